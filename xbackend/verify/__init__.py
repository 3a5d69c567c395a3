"""Checks that two runs compute the same training, for `xb verify` and `xb compare`.

`xb verify` (`run.py`) trains a job for a few updates and records a trace: losses, gradient norms and compressed
gradients. It compares that with the trace of the unmodified library model on the CPU, or with a recorded trace. `xb
compare` (`curves.py`) compares the logged metrics of two runs.
"""
