"""Wrappers that call torch_npu's fused operators for the Ascend backend.

Each function returns None for inputs that its operator's documentation does not cover on Atlas A2 and A3. The caller
then falls back to plain torch. The module `torch_npu` is passed as an argument, so that an emulator can replace it.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xbackend.kernels.attention_options import AttentionOptions
from xbackend.kernels.grouped import RowGroups
from xbackend.libraries.torch_compat import disable_dispatch_modes, is_tensor_wrapper

#: The module torch_npu, which has no types, or its emulator.
TorchNpu: TypeAlias = Any

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_MAX_ATTENTION_HEADS = 256
_MAX_ATTENTION_HEAD_SIZE = 768
_MAX_ATTENTION_TOKENS = 2**20
#: The documentation allows "1K" documents in a call. This is the smaller reading of that.
_MAX_ATTENTION_DOCUMENTS = 1000
#: The causal modes take a square mask of this side, whatever the length of the sequence.
_MASK_SIDE = 2048
# The values of `sparse_mode`: causal from the first key, causal from the last key, and a sliding window.
_CAUSAL_FROM_TOP_LEFT = 2
_CAUSAL_FROM_BOTTOM_RIGHT = 3
_BAND = 4

_RMS_NORM_DIMENSIONS = range(2, 9)

_MAX_ROTARY_HEAD_SIZE = 894
_MAX_ROTARY_SAMPLES_OR_HEADS = 999

_MAX_GROUPS = 1024
_MAX_GROUPED_WIDTH = 65535
# The values of `group_type`: the groups divide the rows of the result, or the dimension that is summed over.
_GROUPED_BY_ROWS = 0
_GROUPED_BY_SUMMED_DIMENSION = 2
#: The `split_item` that asks for one result tensor.
_ONE_RESULT = 2
#: The `group_list_type` of a list that says where each group ends.
_LIST_OF_ENDS = 0


def _are_supported(*tensors: Tensor) -> bool:
    """Return whether every tensor has a supported dtype, is not empty, and is no wrapper such as DTensor."""
    for tensor in tensors:
        if tensor.dtype not in _DTYPES or tensor.numel() == 0 or is_tensor_wrapper(type(tensor)):
            return False
    return True


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """Return the mask for the causal modes. True hides a key, which is the opposite of torch's masks."""
    # The mask is made once, outside any mode, so that recompute sees the same operators in both of its passes.
    with disable_dispatch_modes():
        mask = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device="cpu")
        return mask.triu_(1).to(device)


def attention(
    torch_npu: TorchNpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Compute attention over tensors of shape (batch, heads, sequence, head size)."""
    if not _fits_attention(query, key, value, options.dropout):
        return None

    _batch, heads, query_count, _head_size = query.shape
    keywords = _make_keywords(options, sinks, query.device, query_count=query_count, key_count=key.shape[2])
    output: Tensor = torch_npu.npu_fusion_attention(query, key, value, heads, "BNSD", **keywords)[0]
    return output


def document_attention(
    torch_npu: TorchNpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    document_lengths: Sequence[int],
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Compute causal attention within each of several joined documents, over (1, heads, tokens, head size).

    One call takes up to `_MAX_ATTENTION_DOCUMENTS` documents, in the layout TND: (tokens, heads, head size). The
    operator reads their boundaries from a list on the host, so nothing is copied to the device.
    """
    if not _fits_attention(query, key, value, options.dropout):
        return None

    heads = query.shape[1]
    longest = max(document_lengths)
    keywords = _make_keywords(options, sinks, query.device, query_count=longest, key_count=longest)

    outputs = []
    start = 0
    for first_document in range(0, len(document_lengths), _MAX_ATTENTION_DOCUMENTS):
        lengths = document_lengths[first_document : first_document + _MAX_ATTENTION_DOCUMENTS]
        ends = list(itertools.accumulate(lengths))
        stop = start + ends[-1]
        states = [tensor.squeeze(0).transpose(0, 1)[start:stop] for tensor in (query, key, value)]
        results = torch_npu.npu_fusion_attention(
            *states, heads, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **keywords
        )
        outputs.append(results[0])
        start = stop

    output: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.transpose(0, 1).unsqueeze(0)


def _fits_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Return whether the attention operator takes these tensors of shape (batch, heads, sequence, head size)."""
    _batch, heads, query_count, head_size = query.shape
    if heads > _MAX_ATTENTION_HEADS or head_size > _MAX_ATTENTION_HEAD_SIZE:
        return False
    if max(query_count, key.shape[2]) > _MAX_ATTENTION_TOKENS or value.shape != key.shape:
        return False
    return dropout < 1 and _are_supported(query, key, value)


def _make_keywords(
    options: AttentionOptions, sinks: Tensor | None, device: torch.device, *, query_count: int, key_count: int
) -> dict[str, object]:
    """Return the attention operator's keywords for `options` and `sinks`."""
    keywords: dict[str, object] = {"scale": options.scale, "keep_prob": 1 - options.dropout}
    if sinks is not None:
        keywords["sink"] = sinks.float()
    if options.causal:
        # Without a mask, the operator would ignore the mode and attend to every key.
        keywords["atten_mask"] = _causal_mask(device)
        keywords |= _choose_sparse_mode(query_count, key_count, options.window)
    return keywords


def _choose_sparse_mode(query_count: int, key_count: int, window: int | None) -> dict[str, int]:
    """Return the operator's keywords that choose which earlier keys a query sees. "tockens" is torch_npu's spelling."""
    if window is not None and window < key_count:
        return {"sparse_mode": _BAND, "pre_tockens": window - 1, "next_tockens": 0}
    if query_count == key_count:
        return {"sparse_mode": _CAUSAL_FROM_TOP_LEFT}
    return {"sparse_mode": _CAUSAL_FROM_BOTTOM_RIGHT}


def rms_norm(torch_npu: TorchNpu, hidden: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """Normalize the last dimension by its root mean square, and scale it by `weight`."""
    if hidden.ndim not in _RMS_NORM_DIMENSIONS or weight.dtype != hidden.dtype or not _are_supported(hidden, weight):
        return None
    output: Tensor = torch_npu.npu_rms_norm(hidden, weight, epsilon=eps)[0]
    return output


def swiglu(torch_npu: TorchNpu, gate: Tensor, up: Tensor) -> Tensor | None:
    """Compute `silu(gate) * up`."""
    if not _are_supported(gate, up):
        return None
    joined = torch.cat([gate, up], dim=-1).contiguous()
    output: Tensor = torch_npu.npu_swiglu(joined, dim=-1)
    return output


def rotary(torch_npu: TorchNpu, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """Rotate states of shape (batch, heads, sequence, head size) by tables of shape (1, 1, sequence, head size)."""
    batch, heads, _length, head_size = states.shape
    if head_size % 2 or head_size > _MAX_ROTARY_HEAD_SIZE or max(batch, heads) > _MAX_ROTARY_SAMPLES_OR_HEADS:
        return None
    if cos.dtype != states.dtype or cos.shape[-1] != head_size or not _are_supported(states, cos, sin):
        return None
    output: Tensor = torch_npu.npu_rotary_mul(states, cos, sin, rotary_mode="half")
    return output


def multiply_groups(torch_npu: TorchNpu, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor | None:
    """Compute `GroupedKernels.multiply`."""
    if max(weights.shape[1:]) > _MAX_GROUPED_WIDTH:
        return None
    return _grouped_matmul(torch_npu, rows, weights, groups, _GROUPED_BY_ROWS)


def sum_outer_products(torch_npu: TorchNpu, left: Tensor, right: Tensor, groups: RowGroups) -> Tensor | None:
    """Compute `GroupedKernels.sum_outer_products`."""
    if max(left.shape[1], right.shape[1]) > _MAX_GROUPED_WIDTH:
        return None
    return _grouped_matmul(torch_npu, left.T, right, groups, _GROUPED_BY_SUMMED_DIMENSION)


def _grouped_matmul(
    torch_npu: TorchNpu, left: Tensor, right: Tensor, groups: RowGroups, group_type: int
) -> Tensor | None:
    if len(groups.counts) > _MAX_GROUPS or not _are_supported(left, right):
        return None
    # A list of ends, unlike one of counts, may have a single entry.
    results: list[Tensor] = torch_npu.npu_grouped_matmul(
        [left],
        [right],
        group_list=groups.ends.long(),
        split_item=_ONE_RESULT,
        group_type=group_type,
        group_list_type=_LIST_OF_ENDS,
    )
    return results[0]
