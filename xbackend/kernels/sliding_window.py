"""Sliding-window attention through torch's own operator, in memory that is linear in the sequence.

Queries go in blocks, and each block sees only the keys that its window reaches. So one small mask serves every
block of every layer.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_BLOCK_QUERIES = 1024
#: CUDA's kernels copy a mask whose rows are not aligned, and refuse one whose first element is not.
_ALIGNMENT = 64


def attend_in_window(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    window: int,
    mask_dtype: torch.dtype,
) -> Tensor:
    """A position sees itself and the `window - 1` before it. Fewer queries than keys are the last positions.

    Tensors are (batch, heads, sequence, head size). `attend` takes a query, a key, a value and a mask.
    """
    length = key.shape[2]
    first_query = length - query.shape[2]
    block = min(_BLOCK_QUERIES, _aligned(length))
    mask = _band(block, window, mask_dtype, query.device)
    keys_before_block = mask.shape[1] - block

    results = []
    for block_start in range(first_query // block * block, length, block):
        query_start = max(block_start, first_query)
        end = min(block_start + block, length)
        first_column = block_start - keys_before_block  # The position that the mask's first column stands for.
        key_start = max(first_column, 0)
        rows = slice(query_start - block_start, end - block_start)
        columns = slice(key_start - first_column, end - first_column)
        queries = query[:, :, query_start - first_query : end - first_query]
        results.append(attend(queries, key[:, :, key_start:end], value[:, :, key_start:end], mask[rows, columns]))
    return results[0] if len(results) == 1 else torch.cat(results, dim=2)


def _aligned(count: int) -> int:
    return math.ceil(count / _ALIGNMENT) * _ALIGNMENT


@functools.lru_cache(maxsize=4)
def _band(block: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(block, earlier keys + block). A boolean mask is true, and any other is zero, where a query sees a key."""
    earlier_keys = _aligned(window - 1)
    # It outlives this call, so it must not belong to whichever mode happens to be on.
    with _disable_current_modes(), torch.inference_mode(False):
        is_seen = torch.ones(block, earlier_keys + block, dtype=torch.bool, device=device)
        is_seen.tril_(earlier_keys).triu_(earlier_keys - window + 1)
        if dtype == torch.bool:
            return is_seen
        return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, -torch.inf)
