- id: dldepth-check
  name: dldepth check
  description: Hold the models in dldepth.yaml to their limits, baselines and shapes.
  entry: dldepth check
  # The models need the project's own environment, so dldepth is taken from there.
  language: system
  pass_filenames: false
  files: \.(py|ya?ml|json)$
