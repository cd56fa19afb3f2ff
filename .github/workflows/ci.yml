name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # torch's CPU build spares gigabytes of CUDA libraries, and pip prefers it where it finds both.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: .nox/shared
          key: nox-${{ steps.python.outputs.python-version }}-${{ hashFiles('pyproject.toml', 'noxfile.py') }}
      - run: pip install nox
      - name: Functoriality gate
        run: nox -s functoriality
      - name: All other sessions, as root, which slurmd must be to start jobs
        run: sudo --preserve-env=PIP_EXTRA_INDEX_URL,LD_LIBRARY_PATH env "PATH=$PATH" bash .ci/run

  lowest:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: pip install nox
      - run: nox -s lowest
