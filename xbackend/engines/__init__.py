"""Engines lay a family's units out on ranks and run updates.

`base.py` has the interface and the arithmetic of an update, and `layout.py` builds one rank's part of the model. The
packages `megatron`, `deepspeed` and `mesh` each connect these to one library.
"""
