"""The unmodified `xb` command on the simulated GPU and NPU."""
