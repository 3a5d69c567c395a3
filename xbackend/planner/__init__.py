"""The planner behind `xb plan`: it estimates memory and step time, and searches for the fastest layout that fits.

A *layout* is a choice of engine, parallel degrees, ZeRO stage, micro-batch size and recompute mode. `trace` runs the
model on meta tensors, `stages` divides it among pipeline ranks, `memory` and `timing` estimate one layout, and `search`
ranks all of them. The commands enter through `planning`. Only `calibration` needs a device.
"""
