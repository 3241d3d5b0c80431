name: CI

on: [push, pull_request]

jobs:
  ci:
    runs-on: ubuntu-24.04
    # The image brings the CUDA toolkit. .ci/run installs the rest.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y git make bzip2 curl
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: bash .ci/run
