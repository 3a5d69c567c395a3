"""torch's fused CUDA operators, each where its contract holds. Otherwise, None."""

import torch
from torch import Tensor

_FLASH_DTYPES = (torch.float16, torch.bfloat16)
#: Larger heads have no backward kernel on some cards.
_LARGEST_FLASH_HEAD = 192


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """It is one kernel where both have one type."""
    if weight.dtype != x.dtype:
        return None
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def windowed_attention(query: Tensor, key: Tensor, value: Tensor, *, window: int, scale: float | None) -> Tensor | None:
    """FlashAttention, which needs no mask. Tensors are (batch, heads, sequence, head size), on Ampere or later.

    Up to torch 2.13, `scaled_dot_product_attention` cannot pass a window on to the operator that it calls itself.
    """
    tensors = (query, key, value)
    head_size = query.shape[-1]
    has_flash_kernel = head_size % 8 == 0 and head_size <= _LARGEST_FLASH_HEAD and value.shape == key.shape
    is_laid_out = all(tensor.is_cuda and tensor.stride(-1) == 1 and tensor.numel() for tensor in tensors)
    if query.dtype not in _FLASH_DTYPES or not has_flash_kernel or not is_laid_out:
        return None
    results = torch.ops.aten._flash_attention_forward(
        *(tensor.transpose(1, 2) for tensor in tensors),
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=query.shape[2],
        max_k=key.shape[2],
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1,
        window_size_right=0,
    )
    output: Tensor = results[0]
    return output.transpose(1, 2)
