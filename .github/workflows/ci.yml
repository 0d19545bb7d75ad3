name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    # Ubuntu 24.04 forbids the user namespaces in which rehearsals run.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    env:
      # vLLM's test environment needs PyTorch's CPU build. Set this repository variable to the
      # index that PyTorch's installation page gives for CPUs.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
