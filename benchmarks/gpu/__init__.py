"""What `ci/gpu` runs: the checks and benchmarks for a machine with a GPU. docs/gpu-checks.md describes them."""
