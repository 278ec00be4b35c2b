name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  all:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    container:
      # The guests' kernels come from this release's archive.
      image: golang:1.26-bookworm
      options: --device /dev/kvm
    steps:
      - uses: actions/checkout@v4
        with:
          # The stage "compat" builds the released commit.
          fetch-depth: 0
      # The checkout belongs to another user than the container's, so git would refuse it.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: tests/run

  in-process:
    strategy:
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - run: go test ./...
