"""The job files that `xb init` writes."""
