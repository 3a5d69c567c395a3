"""A simulated GPU and NPU for the tests: device types of their own, with their rules, on the CPU's kernels."""
