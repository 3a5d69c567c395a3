"""Keeps every router's bias in an fp32 buffer, as DeepSeek-V3's code does.

Such a bias shifts the scores for the choice of experts alone. Its entries may be large and lie close together, so half
precision would send tokens to other experts. Some stock models keep it in a frozen parameter, or in a buffer of the
model's precision.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

#: What stock models call a router's bias.
BIAS_NAMES = ("e_score_correction_bias", "expert_bias")


def hold_biases_in_fp32(model: nn.Module) -> None:
    """Make an fp32 buffer of each router's bias in a newly built model, whose biases are still zero."""
    for module in model.modules():
        for attribute in BIAS_NAMES:
            bias = getattr(module, attribute, None)
            if not isinstance(bias, Tensor) or bias.requires_grad:
                continue
            if isinstance(bias, nn.Parameter) or bias.dtype != torch.float32:
                delattr(module, attribute)
                module.register_buffer(attribute, torch.zeros(bias.shape, dtype=torch.float32, device=bias.device))


def restore_biases(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a model that transformers has loaded from `weights` its routers' biases unrounded."""
    for name, bias in weights.items():
        owner_name, _, attribute = name.rpartition(".")
        if attribute in BIAS_NAMES:
            owner = model.get_submodule(owner_name)
            delattr(owner, attribute)
            owner.register_buffer(attribute, bias)
