"""Proof that two runs are the same training."""
