"""Wrappers that call torch's fused CUDA operators for the CUDA backend.

Each function returns None for inputs that its operator does not cover. The caller then falls back to plain torch.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from xbackend.libraries.torch_compat import (
    disable_dispatch_modes,
    flash_attention_in_documents,
    flash_attention_in_window,
)

_FLASH_DTYPES = (torch.float16, torch.bfloat16)
_FLASH_HEAD_MULTIPLE = 8
#: Larger heads have no backward kernel on some GPUs.
_MAX_FLASH_HEAD_SIZE = 192
#: FlashAttention gives each document a row of its launch grid, and CUDA allows no more rows than this.
_MAX_FLASH_DOCUMENTS = 65535
#: This is more micro-batches than a pipeline has in flight, so recompute finds the offsets of its forward pass.
_CACHED_OFFSETS = 256


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """Normalize the last dimension. torch does that in one kernel only if both tensors have the same type."""
    if weight.dtype != hidden.dtype:
        return None
    return torch.nn.functional.rms_norm(hidden, weight.shape, weight, eps)


def windowed_attention(query: Tensor, key: Tensor, value: Tensor, *, window: int, scale: float | None) -> Tensor | None:
    """Compute causal sliding-window attention with FlashAttention, without building a mask.

    The tensors are (batch, heads, sequence, head size). The caller must check that the GPU is Ampere or later.
    """
    if not _fits_flash_attention(query, key, value):
        return None
    return flash_attention_in_window(query, key, value, window=window, scale=scale)


def document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    document_lengths: Sequence[int],
    window: int | None,
    scale: float | None,
) -> Tensor | None:
    """Compute causal attention within each of several joined documents, in one variable-length FlashAttention call.

    The tensors are (1, heads, tokens, head size). The caller must check that the GPU is Ampere or later.
    """
    if len(document_lengths) > _MAX_FLASH_DOCUMENTS or not _fits_flash_attention(query, key, value):
        return None
    offsets = _copy_offsets_to_device(tuple(document_lengths), query.device)
    longest = max(document_lengths)
    return flash_attention_in_documents(query, key, value, offsets=offsets, longest=longest, window=window, scale=scale)


def _fits_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether FlashAttention takes tensors of these types, head sizes and strides."""
    head_size = query.shape[-1]
    if head_size % _FLASH_HEAD_MULTIPLE or head_size > _MAX_FLASH_HEAD_SIZE:
        return False
    if query.dtype not in _FLASH_DTYPES or value.shape != key.shape:
        return False
    return all(tensor.is_cuda and tensor.stride(-1) == 1 and tensor.numel() > 0 for tensor in (query, key, value))


@functools.lru_cache(maxsize=_CACHED_OFFSETS)
def _copy_offsets_to_device(document_lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Return where each document starts, and where the last one ends: the lengths (3, 2) give [0, 3, 5].

    All layers of a micro-batch share one copy, for which the host does not wait.
    """
    offsets = list(itertools.accumulate(document_lengths, initial=0))
    # The tensor is cached, so it must not be created under the caller's dispatch mode or inference mode.
    with disable_dispatch_modes(), torch.inference_mode(False):
        on_host = torch.tensor(offsets, dtype=torch.int32, device="cpu").pin_memory()
        return on_host.to(device, non_blocking=True)
