# `dldepth check` holds these models to their limits. Paths are relative to this file.
# After a change that is meant, run `dldepth check --update` and commit the baseline.
models:
  - model: net.yaml
    input: 1x3x8x8
    baseline: baselines/net.json
    limits:
      # Each metric takes max_increase (5%, 100K) over the baseline, max (26M, 4.2G), or both.
      params:
        max_increase: 0%
      macs:
        max_increase: 0%
      effective_depth:
        max_increase: 0
