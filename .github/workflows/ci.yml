name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        parts: [lint, test, test-long, core-3.10, core-3.12, core-newest]
    container:
      image: python:3.11-bookworm
      # Privileged, for the tests that make namespaces and mount a /proc of their own.
      options: --init --shm-size=2g --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: bash .ci/run ${{ matrix.parts }}
