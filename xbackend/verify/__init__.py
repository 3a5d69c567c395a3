"""Checking that two runs are the same training: `xb verify` and `xb compare`."""
