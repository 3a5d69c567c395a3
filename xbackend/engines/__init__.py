"""Engines distribute a model over the ranks and run its forward pass, backward pass and optimizer step.

`base.py` has the `Engine` interface and the logic that all engines share, and `layout.py` builds one rank's part of the
model. The packages `megatron`, `deepspeed` and `mesh` implement the interface on megatron-core, DeepSpeed and DTensor.
"""
