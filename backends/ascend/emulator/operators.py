"""torch_npu's fused operators, computed with torch from their documented contracts.

The functions keep torch_npu's argument names, and have only the arguments that the backend gives. A result that the
backend does not read, such as a softmax statistic, is None. The limits are stated here a second time on purpose, so
that a wrong limit in the backend fails under emulation.

In the names of layouts, B is the batch, N the heads, S the sequence, and D the head size. T is the tokens of
several sequences that are joined end to end.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.libraries.torch_compat import disable_function_modes

from .rules import require

_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
#: The default of `pre_tockens` and `next_tockens`, which puts no bound on how far a query sees.
_UNBOUNDED = 2**31 - 1
#: Besides its output, the attention operator returns this many values for its own backward pass.
_ATTENTION_EXTRA_RESULTS = 6

# The values of `sparse_mode`. The first two take a whole mask, and the others a compressed one.
_MASK_WITHIN_BAND = 0
_MASK_ONLY = 1
_CAUSAL_FROM_TOP_LEFT = 2
_CAUSAL_FROM_BOTTOM_RIGHT = 3
_BAND = 4
_COMPRESSED_MASK_SHAPE = (2048, 2048)


def _require_one_dtype(operator: str, *tensors: Tensor) -> None:
    """Raise unless all the tensors are non-empty and share one supported floating-point dtype."""
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= _DTYPES, f"{operator} takes one of fp16, bf16 and fp32, not {dtypes}")
    require(all(tensor.numel() for tensor in tensors), f"{operator} takes no empty tensor")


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
    pre_tockens: int = _UNBOUNDED,
    next_tockens: int = _UNBOUNDED,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = _MASK_WITHIN_BAND,
    sink: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Compute attention in the layout BNSD, or within each of several joined sequences in the layout TND.

    `atten_mask` is true where a key is hidden. `pre_tockens` and `next_tockens` are how many keys before and after
    its own position a query sees. For TND, `actual_seq_qlen` and `actual_seq_kvlen` say where each sequence ends.
    `sink` has one more logit for each head's softmax.
    """
    _require_one_dtype("npu_fusion_attention", query, key, value)
    require(input_layout in ("BNSD", "TND"), "the emulator's attention has only the layouts BNSD and TND")
    require(query.ndim == len(input_layout), "attention takes tensors with a dimension for each letter of the layout")
    heads = query.shape[1]
    require(head_num == heads <= 256, "attention takes up to 256 heads, and head_num must be the query's head count")
    require(heads % key.shape[1] == 0, "the query's head count must be a multiple of the key's")
    require(query.shape[-1] <= 768, "attention takes heads of up to 768 features")
    require(0 < keep_prob <= 1, "keep_prob must be above 0 and at most 1")
    require(sink is None or (sink.dtype == torch.float32 and sink.shape == (heads,)), "sink is one fp32 for each head")

    attend = functools.partial(
        _attend,
        mask=atten_mask,
        mode=sparse_mode,
        before=pre_tockens,
        after=next_tockens,
        scale=scale,
        dropout=1 - keep_prob,
        sink=sink,
    )
    unread = (None,) * _ATTENTION_EXTRA_RESULTS
    if input_layout == "BNSD":
        require(actual_seq_qlen is None and actual_seq_kvlen is None, "only TND takes the ends of sequences")
        return (attend(query, key, value), *unread)

    takes_whole_mask = atten_mask is not None and sparse_mode in (_MASK_WITHIN_BAND, _MASK_ONLY)
    require(not takes_whole_mask, "the emulator's TND has only the compressed mask")
    queries = _split_sequences(query, actual_seq_qlen)
    keys = _split_sequences(key, actual_seq_kvlen)
    values = _split_sequences(value, actual_seq_kvlen)
    require(len(queries) == len(keys), "actual_seq_qlen and actual_seq_kvlen must list equally many sequences")
    outputs = [attend(*states) for states in zip(queries, keys, values, strict=True)]
    joined = torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])
    return (joined, *unread)


def _split_sequences(states: Tensor, ends: Sequence[int] | None) -> Sequence[Tensor]:
    """Check the ends of the sequences in a TND tensor, and return each sequence as BNSD with a batch of one."""
    require(isinstance(ends, list | tuple), "TND takes actual_seq_qlen and actual_seq_kvlen, as lists on the host")
    assert ends is not None
    require(1 <= len(ends) <= 1024, "TND takes up to 1024 sequences")
    require(len(states) <= 2**20, "TND takes up to 2**20 tokens in all")

    lengths = [end - start for start, end in itertools.pairwise([0, *ends])]
    require(ends[-1] == len(states), "the lengths of TND are cumulative, so the last is the number of tokens")
    # The real operator would take a leading zero for an empty sequence.
    require(min(lengths) > 0, "the emulator's TND has no empty sequences, so its lengths have no leading zero")
    return torch.split(states.transpose(0, 1).unsqueeze(0), lengths, dim=2)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None,
    mode: int,
    before: int,
    after: int,
    scale: float,
    dropout: float,
    sink: Tensor | None,
) -> Tensor:
    """Compute attention in the layout BNSD. `_compute_visible_keys` explains the arguments that choose the keys."""
    key_count = key.shape[2]
    require(max(query.shape[2], key_count) <= 2**20, "attention takes sequences of up to 2**20 tokens")

    is_visible = None
    if mask is None:
        require(mode == _MASK_WITHIN_BAND, "without atten_mask, sparse_mode is ignored and attention is full")
    else:
        is_visible = _compute_visible_keys(mask, query.shape, key_count, mode=mode, before=before, after=after)
        require(bool(is_visible.any(dim=-1).all()), "a query that sees no key needs inner_precise=2, which TND lacks")

    if sink is not None:
        return _attend_with_sink(query, key, value, sink, is_visible=is_visible, scale=scale, dropout=dropout)

    # The emulator's rules for torch's own attention do not apply to this operator.
    with disable_function_modes():
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask=is_visible, dropout_p=dropout, scale=scale, enable_gqa=True
        )


def _attend_with_sink(
    query: Tensor, key: Tensor, value: Tensor, sink: Tensor, *, is_visible: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """Compute attention in fp32, with `sink` as a last column of the scores that is dropped after the softmax."""
    queries_per_key = query.shape[1] // key.shape[1]
    scores = query.float() @ key.float().repeat_interleave(queries_per_key, dim=1).mT * scale
    if is_visible is not None:
        scores = scores.masked_fill(~is_visible, -torch.inf)

    sink_column = sink.view(-1, 1, 1).expand(*scores.shape[:-1], 1)
    probabilities = torch.cat([scores, sink_column], dim=-1).softmax(dim=-1)[..., :-1]
    output = functional.dropout(probabilities, dropout) @ value.float().repeat_interleave(queries_per_key, dim=1)
    return output.to(query.dtype)


def _compute_visible_keys(
    mask: Tensor, query_shape: torch.Size, key_count: int, *, mode: int, before: int, after: int
) -> Tensor:
    """Check the operator's mask, and return torch's form of it: (..., queries, keys), true where a key is seen.

    `mode`, `before` and `after` are the operator's `sparse_mode`, `pre_tockens` and `next_tockens`. Modes 0 and 1 use
    the values of `mask`. Modes 2 to 4 only require the fixed compressed mask, and derive visibility from positions.
    """
    batch, heads, query_count, _head_size = query_shape
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8, with True for what is hidden")
    require(_MASK_WITHIN_BAND <= mode <= _BAND, "the emulator's attention has only the sparse modes 0 to 4")

    first_query = 0
    if mode in (_CAUSAL_FROM_BOTTOM_RIGHT, _BAND):
        first_query = key_count - query_count
    query_positions = torch.arange(first_query, first_query + query_count, device=mask.device)
    key_positions = torch.arange(key_count, device=mask.device)
    distance_ahead = key_positions - query_positions[:, None]
    is_in_band = (-before <= distance_ahead) & (distance_ahead <= after)

    if mode in (_CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT, _BAND):
        require(_is_compressed_mask(mask), "sparse modes 2 to 4 take a mask of 2048 x 2048, True above its diagonal")
        if mode == _BAND:
            return is_in_band
        return distance_ahead <= 0

    has_valid_batch = mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads))
    require(
        has_valid_batch and mask.shape[-2:] == (query_count, key_count),
        "atten_mask is not broadcast over queries or keys, and must be SS, 11SS, B1SS or BNSS",
    )
    is_visible = ~mask.bool()
    if mode != _MASK_ONLY:
        sees_past_band = (is_visible & ~is_in_band).any()
        require(not sees_past_band, "atten_mask disagrees with pre_tockens and next_tockens")
    return is_visible


def _is_compressed_mask(mask: Tensor) -> bool:
    """Return whether the mask is true above its diagonal, judged by its edges to spare four million comparisons."""
    if mask.shape != _COMPRESSED_MASK_SHAPE:
        return False
    return bool(mask[0, 1]) and not mask[0, 0] and not mask[-1].any()


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalize the last dimension. Return the result, and the reciprocal of each root mean square."""
    if gamma.dtype == torch.float32:
        _require_one_dtype("npu_rms_norm", self)
    else:
        _require_one_dtype("npu_rms_norm", self, gamma)
    require(2 <= self.ndim <= 8, "npu_rms_norm takes 2 to 8 dimensions")
    require(gamma.shape == self.shape[-1:], "the emulator's RMS norm is over the last dimension")

    hidden = self.float()
    mean_square = hidden.square().mean(dim=-1, keepdim=True)
    inverse_rms = torch.rsqrt(mean_square + epsilon)
    output = hidden * inverse_rms * gamma
    return output.to(self.dtype), inverse_rms


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """Compute `silu(gate) * up`, where the two are the halves of `self` along `dim`."""
    _require_one_dtype("npu_swiglu", self)
    require(self.is_contiguous() and self.shape[dim] % 2 == 0, "npu_swiglu takes a contiguous tensor of even width")

    gate, up = self.float().chunk(2, dim)
    output = gate * gate.sigmoid() * up
    return output.to(self.dtype)


def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """Rotate (batch, heads, sequence, head size) by the cosines `r1` and the sines `r2`."""
    _require_one_dtype("npu_rotary_mul", self, r1, r2)
    require(rotary_mode == "half" and self.ndim == 4, "the emulator's rotary has only the mode half, on BNSD")
    batch, heads, length, head_size = self.shape
    require(head_size % 2 == 0 and head_size < 896, "npu_rotary_mul takes an even head size below 896")
    require(max(batch, heads) < 1000, "npu_rotary_mul takes fewer than 1000 samples and heads")
    table_shapes = [(1, 1, length, head_size), (batch, 1, length, head_size), (batch, heads, length, head_size)]
    require(r1.shape == r2.shape and r1.shape in table_shapes, "npu_rotary_mul's tables must be 11SD, B1SD or BNSD")

    states = self.float()
    first, second = states.chunk(2, dim=-1)
    output = states * r1 + torch.cat([-second, first], dim=-1) * r2
    return output.to(self.dtype)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
) -> list[Tensor]:
    """Multiply by groups. Like the real operator, this has no derivative.

    `group_list` says where each group ends. With `group_type` 0, the groups divide the rows of `x`, and each has a
    matrix of `weight`. With 2, they divide the dimension that is summed over, and each has a matrix of the result.
    """
    require(len(x) == len(weight) == 1, "the emulator's grouped product takes one tensor on each side")
    left = x[0].detach()
    right = weight[0].detach()
    _require_one_dtype("npu_grouped_matmul", left, right)
    require(split_item in (2, 3), "npu_grouped_matmul needs split_item 2 or 3 for single tensors")
    require(group_list_type == 0, "the emulator's grouped product takes only the ends of the groups")
    require(isinstance(group_list, Tensor) and group_list.dtype == torch.int64, "group_list must be a tensor of int64")
    assert group_list is not None
    require(len(group_list) <= 1024, "npu_grouped_matmul takes up to 1024 groups")

    if group_type == 0:
        require(left.ndim == 2 and left.is_contiguous(), "with group_type 0, x is a matrix that is not transposed")
        require(right.ndim == 3 and len(right) == len(group_list), "with group_type 0, weight has a matrix per group")
        require(max(right.shape[1:]) < 65536, "npu_grouped_matmul takes widths below 65536")
        rows = len(left)
    else:
        require(group_type == 2, "the emulator's grouped product has only the group types 0 and 2")
        require(left.ndim == 2 and left.T.is_contiguous(), "with group_type 2, x is a transposed matrix")
        require(right.ndim == 2 and right.is_contiguous(), "with group_type 2, weight is a matrix, not transposed")
        require(max(len(left), right.shape[1]) < 65536, "npu_grouped_matmul takes widths below 65536")
        rows = len(right)

    bounds = [0, *read_on_device(group_list)]
    counts = [end - start for start, end in itertools.pairwise(bounds)]
    require(min(counts) >= 0 and bounds[-1] == rows, "group_list must not decrease, and must end with the last row")
    if group_type == 0:
        return [torch.cat([part @ matrix for part, matrix in zip(left.split(counts), right, strict=True)])]

    sums = torch.stack([a @ b for a, b in zip(left.split(counts, dim=1), right.split(counts), strict=True)])
    # The documentation does not say what an empty group gets, so nothing may rely on it.
    for index, count in enumerate(counts):
        if count == 0:
            sums[index].fill_(torch.nan)
    return [sums]


def read_on_device(numbers: Tensor) -> list[int]:
    """Read numbers that the real operator reads on the device. The tests' simulated NPU replaces this function."""
    return numbers.tolist()
