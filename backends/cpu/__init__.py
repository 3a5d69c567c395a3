"""Plain CPUs, over gloo."""
