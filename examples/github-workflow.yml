# Copy to .github/workflows/architecture.yml.
name: Architecture
on: pull_request
permissions:
  contents: read
jobs:
  dldepth:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # only --base needs the history
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      # Your models' requirements.
      - run: pip install -r requirements.txt
      # dldepth is not on PyPI, where its name could lead to someone else's package. Write here where your copy is:
      # a path such as ./vendor/dldepth, a wheel, or git+URL@COMMIT. A repository variable would not reach forks.
      - run: pip install "${DLDEPTH_SOURCE:?Set this in the workflow to a folder, wheel or git URL of dldepth}"
        env:
          DLDEPTH_SOURCE: ""
      # To compare with the target branch and keep no baseline, add: --base "origin/$GITHUB_BASE_REF"
      - run: dldepth check
