name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets:
          [check, test, test-runs, test-families, test-browser, test-cluster, test-downloads, test-faults, test-vllm test-libtpu]
    steps:
      - name: Make room for PyTorch and vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: matrix.targets == 'test-cluster'
        uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.targets }}
