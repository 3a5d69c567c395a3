"""What `ci/gpu` runs: the checks and benchmarks for a machine with a GPU. docs/development.md describes them."""
