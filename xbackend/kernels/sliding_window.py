"""Sliding-window attention through torch's own operator, in memory that is linear in the sequence.

Queries go in blocks, and each block sees only the keys that its window reaches. So one small mask serves every
block of every layer.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from xbackend.libraries.torch_compat import disable_dispatch_modes

_BLOCK_QUERIES = 1024
#: Fused kernels copy a mask whose rows are not aligned, and refuse one whose first element is not.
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
    """Let each position attend to itself and to the `window - 1` positions before it.

    The tensors are (batch, heads, sequence, head size). If there are fewer queries than keys, the queries are the last
    positions. `attend` takes a query, a key, a value and a mask.
    """
    length = key.shape[2]
    first_query = length - query.shape[2]
    block_size = min(_BLOCK_QUERIES, _round_up_to_alignment(length))
    mask = _band_mask(block_size, window, mask_dtype, query.device)
    keys_before_block = mask.shape[1] - block_size

    outputs = []
    first_block_start = first_query // block_size * block_size
    for block_start in range(first_block_start, length, block_size):
        # These four are positions in the sequence. `first_column` is the position of the mask's first key, which is
        # negative for the first blocks.
        first_column = block_start - keys_before_block
        query_start = max(block_start, first_query)
        key_start = max(first_column, 0)
        end = min(block_start + block_size, length)

        rows = slice(query_start - block_start, end - block_start)
        columns = slice(key_start - first_column, end - first_column)
        block_query = query[:, :, query_start - first_query : end - first_query]
        block_key = key[:, :, key_start:end]
        block_value = value[:, :, key_start:end]
        outputs.append(attend(block_query, block_key, block_value, mask[rows, columns]))

    if len(outputs) == 1:
        return outputs[0]
    return torch.cat(outputs, dim=2)


def _round_up_to_alignment(count: int) -> int:
    return math.ceil(count / _ALIGNMENT) * _ALIGNMENT


@functools.lru_cache(maxsize=4)
def _band_mask(block_size: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the mask of one block of queries, of shape (block size, earlier keys + block size).

    Where a query sees a key, a boolean mask is true and an additive mask is zero.
    """
    earlier_keys = _round_up_to_alignment(window - 1)
    # The mask is cached, so it must not be created under the caller's dispatch mode or inference mode.
    with disable_dispatch_modes(), torch.inference_mode(False):
        is_visible = torch.ones(block_size, earlier_keys + block_size, dtype=torch.bool, device=device)
        is_visible.tril_(earlier_keys)
        is_visible.triu_(earlier_keys - window + 1)
        if dtype == torch.bool:
            return is_visible
        additive = torch.zeros_like(is_visible, dtype=dtype)
        return additive.masked_fill_(~is_visible, -torch.inf)
