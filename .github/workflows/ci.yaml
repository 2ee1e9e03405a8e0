name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # a test installs the project from its git URL
      - run: sudo git config --system --add safe.directory '*'
      - run: sudo CI=true bash .ci/run
