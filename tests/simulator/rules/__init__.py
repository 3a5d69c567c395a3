"""Tests that run inside the simulator, one for each rule. ../test_rules.py starts them."""

import os

import torch

DEVICE = os.environ["SIMULATED_DEVICE"]
#: `torch.cuda` or `torch.npu`.
api = getattr(torch, DEVICE)


def ones(*shape, **options):
    return torch.ones(shape, device=DEVICE, **options)
