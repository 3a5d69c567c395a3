"""Tests that run inside the simulator, one for each rule. ../test_rules.py starts them."""

import os

import torch

#: The device type: "cuda" or "npu".
DEVICE = os.environ["SIMULATED_DEVICE"]
#: `torch.cuda` or `torch.npu`.
device_module = getattr(torch, DEVICE)


def device_ones(*shape, **options):
    """Return a tensor of ones on the current simulated device."""
    return torch.ones(shape, device=DEVICE, **options)
