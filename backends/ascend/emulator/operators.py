"""torch_npu's fused operators, computed from their documented contracts.

They have only the arguments that the backend gives. A result that it does not read, such as a statistic, is None.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .rules import require

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FAR = 2**31 - 1


def _of_one_type(operator: str, *tensors: Tensor) -> None:
    dtypes = {x.dtype for x in tensors}
    require(len(dtypes) == 1 and dtypes <= {*_DTYPES}, f"{operator} takes one of fp16, bf16 and fp32, not {dtypes}")
    require(all(x.numel() for x in tensors), f"{operator} takes no empty tensor")


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _FAR,
    next_tockens: int = _FAR,
    sparse_mode: int = 0,
) -> tuple[Tensor | None, ...]:
    _of_one_type("npu_fusion_attention", query, key, value)
    require(input_layout == "BNSD" and query.ndim == 4, "the stand-in's attention has only the layout BNSD")
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    require(head_num == heads <= 256 and heads % key.shape[1] == 0, "up to 256 heads, a multiple of the key's")
    require(size <= 768 and max(queries, keys) <= 2**20, "heads of up to 768 features, over up to 2**20 tokens")
    require(0 < keep_prob <= 1, "keep_prob must be above 0 and at most 1")
    seen = None
    if atten_mask is None:
        require(sparse_mode == 0, "without atten_mask, sparse_mode is ignored and attention is full")
    else:
        seen = _seen(atten_mask, query.shape, keys, sparse_mode, pre_tockens, next_tockens)
        require(bool(seen.any(-1).all()), "a query that sees no key needs inner_precise=2")
    with torch._C.DisableTorchFunction():  # torch's attention has other rules.
        output = functional.scaled_dot_product_attention(
            query, key, value, seen, 1 - keep_prob, scale=scale, enable_gqa=True
        )
    return (output, *[None] * 6)


def _seen(mask: Tensor, shape: torch.Size, keys: int, mode: int, before: int, after: int) -> Tensor:
    batch, heads, queries, _ = shape
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8, with True for what is hidden")
    require(mode in range(5), "the stand-in's attention has only the sparse modes 0 to 4")
    first_query = keys - queries if mode in (3, 4) else 0
    query_positions = torch.arange(first_query, first_query + queries, device=mask.device)
    ahead = torch.arange(keys, device=mask.device) - query_positions[:, None]
    band = (-before <= ahead) & (ahead <= after)
    if mode >= 2:
        # Its corners tell the polarity, and spare each call a look at four million elements.
        is_compressed = mask.shape == (2048, 2048) and mask[0, 1] and not mask[0, 0] and not mask[-1].any()
        require(bool(is_compressed), "sparse modes 2 to 4 take a mask of 2048 x 2048, True above its diagonal")
        return band if mode == 4 else ahead <= 0
    leading = ((), (1, 1), (batch, 1), (batch, heads))
    require(mask.shape[-2:] == (queries, keys) and mask.shape[:-2] in leading, "atten_mask is not broadcast")
    seen = ~mask.bool()
    require(mode == 1 or not (seen & ~band).any(), "atten_mask disagrees with pre_tockens and next_tockens")
    return seen


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    _of_one_type("npu_rms_norm", self, self if gamma.dtype == torch.float32 else gamma)
    require(2 <= self.ndim <= 8, "npu_rms_norm takes 2 to 8 dimensions")
    require(gamma.shape == self.shape[-1:], "the stand-in's RMS norm is over the last dimension")
    exact = self.float()
    rstd = torch.rsqrt(exact.square().mean(-1, keepdim=True) + epsilon)
    return (exact * rstd * gamma).to(self.dtype), rstd


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    _of_one_type("npu_swiglu", self)
    require(self.is_contiguous() and self.shape[dim] % 2 == 0, "npu_swiglu takes a contiguous tensor of even width")
    first, second = self.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(self.dtype)


def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    _of_one_type("npu_rotary_mul", self, r1, r2)
    require(rotary_mode == "half" and self.ndim == 4, "the stand-in's rotary has only the mode half, on BNSD")
    batch, heads, length, size = self.shape
    require(size % 2 == 0 and size < 896, "npu_rotary_mul takes an even head size below 896")
    require(max(batch, heads) < 1000, "npu_rotary_mul takes fewer than 1000 samples and heads")
    tables = [(*leading, length, size) for leading in ((1, 1), (batch, 1), (batch, heads))]
    require(r1.shape == r2.shape and r1.shape in tables, "npu_rotary_mul's tables must be 11SD, B1SD or BNSD")
    first, second = (exact := self.float()).chunk(2, -1)
    return (exact * r1 + torch.cat([-second, first], -1) * r2).to(self.dtype)
