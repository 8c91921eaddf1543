"""Diffs, limits, baselines and dldepth.yaml."""
