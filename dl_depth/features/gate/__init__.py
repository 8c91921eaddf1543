"""dldepth.yaml, limits, baselines and git revisions."""
