"""Wrappers that call torch's fused CUDA operators for the CUDA backend.

Each function returns None for inputs that its operator does not cover. The caller then falls back to plain torch.
"""

import torch
from torch import Tensor

from xbackend.libraries.torch_compat import flash_attention_in_window

_FLASH_DTYPES = (torch.float16, torch.bfloat16)
_FLASH_HEAD_MULTIPLE = 8
#: Larger heads have no backward kernel on some GPUs.
_MAX_FLASH_HEAD_SIZE = 192


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """Normalize the last dimension. torch does that in one kernel only if both tensors have the same type."""
    if weight.dtype != hidden.dtype:
        return None
    return torch.nn.functional.rms_norm(hidden, weight.shape, weight, eps)


def windowed_attention(query: Tensor, key: Tensor, value: Tensor, *, window: int, scale: float | None) -> Tensor | None:
    """Compute causal sliding-window attention with FlashAttention, without building a mask.

    The tensors are (batch, heads, sequence, head size). The caller must check that the GPU is Ampere or later.
    """
    head_size = query.shape[-1]
    if head_size % _FLASH_HEAD_MULTIPLE or head_size > _MAX_FLASH_HEAD_SIZE:
        return None
    if query.dtype not in _FLASH_DTYPES or value.shape != key.shape:
        return None
    for tensor in (query, key, value):
        if not tensor.is_cuda or tensor.stride(-1) != 1 or tensor.numel() == 0:
            return None
    return flash_attention_in_window(query, key, value, window=window, scale=scale)
