# The long tail of the test matrices, of which checks.yaml runs a sample.
name: Nightly

on:
  schedule: [{cron: "17 2 * * *"}]
  workflow_dispatch:

permissions: {contents: read}

jobs:
  test:
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=4g # bubblewrap makes namespaces
    timeout-minutes: 120
    defaults: {run: {shell: bash}}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with: {go-version: stable, cache: false}
      - uses: actions/setup-node@v4
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - run: .ci/run nightly
