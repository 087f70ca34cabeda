name: CI

on:
  push:
    branches: [main]
  pull_request:
  # New advisories appear without any commit.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Test and lint
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # As root in a privileged container, .ci/run can install packages and the tests can create network namespaces.
    container:
      image: rust:1-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends python3-pip python3-venv
      - run: .ci/run

  advisories:
    name: Check advisories
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check advisories
