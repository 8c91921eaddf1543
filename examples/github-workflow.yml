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
      # Your models' requirements, with dldepth among them.
      - run: pip install -r requirements.txt
      # To compare with the target branch and keep no baseline, add: --base "origin/$GITHUB_BASE_REF"
      - run: dldepth check
