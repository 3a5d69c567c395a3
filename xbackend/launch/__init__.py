"""Launch a job: resolve it for this machine and start its workers, or render it as a launch script.

A "worker" is the process of one rank. Either `xb train` starts and supervises the workers itself, or an external
"launcher" such as torchrun starts `xb train` once per rank.
"""
