# The cases that `make test` has no time for: above all, every family in every layout.
name: Exhaustive tests

on:
  schedule:
    # Every Monday and Thursday at 03:17 UTC. GitHub delays the runs that are scheduled on the hour.
    - cron: "17 3 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}

jobs:
  exhaustive:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    env:
      # Without these, tests whose tools are missing would be skipped.
      XB_REQUIRE_SIMULATOR: "1"
      XB_REQUIRE_TRANSFORMERS4: "1"
      XB_REQUIRE_TRL: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-exhaustive
