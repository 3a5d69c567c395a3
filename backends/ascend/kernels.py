"""torch_npu's fused operators, each where its documented contract holds on Atlas A2 and A3. Otherwise, None."""

import functools
from typing import Any

import torch
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: The causal modes take a mask of this size, whatever the sequence's.
_MASK_SIDE = 2048
_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT, _BAND = 2, 3, 4


def _takes(*tensors: Tensor) -> bool:
    """The operators know nothing of DTensor, and refuse empty tensors, such as an idle expert's."""
    return all(x.dtype in _DTYPES and x.numel() and not hasattr(x, "__tensor_flatten__") for x in tensors)


@functools.cache
def _future(device: torch.device) -> Tensor:
    """True hides a key, the opposite of torch's masks. It is made on the host, where no recompute counts its steps."""
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device="cpu").triu_(1).to(device)


def attention(
    library: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor | None:
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    causal = causal or window is not None
    fits = size <= 768 and heads <= 256 and max(queries, keys) <= 2**20 and value.shape == key.shape
    if not (fits and _takes(query, key, value) and dropout < 1) or (causal and queries > keys):
        return None
    # Without a mask, the mode is ignored and attention is full.
    options: dict[str, Any] = {"atten_mask": _future(query.device)} if causal else {}
    if window is not None and window < keys:
        options |= {"sparse_mode": _BAND, "pre_tockens": window - 1, "next_tockens": 0}
    elif causal:
        options["sparse_mode"] = _FROM_TOP_LEFT if queries == keys else _FROM_BOTTOM_RIGHT
    # Its own default is a scale of 1.
    scale = size**-0.5 if scale is None else scale
    result: Tensor = library.npu_fusion_attention(
        query, key, value, heads, "BNSD", scale=scale, keep_prob=1 - dropout, **options
    )[0]
    return result


def rms_norm(library: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if not (_takes(x, weight) and 2 <= x.ndim <= 8 and weight.dtype == x.dtype):
        return None
    result: Tensor = library.npu_rms_norm(x, weight, epsilon=eps)[0]
    return result


def swiglu(library: Any, gate: Tensor, up: Tensor) -> Tensor | None:
    if not _takes(gate, up):
        return None
    result: Tensor = library.npu_swiglu(torch.cat([gate, up], -1).contiguous(), dim=-1)
    return result


def rotary(library: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    batch, heads, _, size = x.shape
    fits = size % 2 == 0 and size < 896 and max(batch, heads) < 1000
    if not (fits and _takes(x, cos, sin) and cos.dtype == x.dtype and cos.shape[-1] == size):
        return None
    result: Tensor = library.npu_rotary_mul(x, cos, sin, rotary_mode="half")
    return result
