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
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tasks need Debian's packages, and the lab needs to make namespaces and load eBPF programs.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --volume /lib/modules:/lib/modules:ro
    steps:
      - uses: actions/checkout@v4
      - name: Prepare the toolchain and the kernel
        run: |
          rustup component add clippy rustfmt
          apt-get update -qq
          apt-get install -qq kmod
          modprobe br_netfilter
      - run: .ci/run
