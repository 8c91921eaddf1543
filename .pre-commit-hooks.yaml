- id: dldepth-check
  name: dldepth check
  description: Hold the models in dldepth.yaml to their limits, baselines and shapes.
  entry: dldepth check
  # The models need the project's own environment, so dldepth is taken from there.
  language: system
  pass_filenames: false
  # pre-commit matches no deleted file, and a model may read a file of any kind.
  always_run: true
  # Without this, it would also run for each push, checkout and commit message that pre-commit is installed for.
  stages: [pre-commit]
  minimum_pre_commit_version: "3.2.0"
