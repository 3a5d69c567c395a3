"""The CPU's grouped products.

torch's `grouped_mm` loops over the groups, and gives each fp32 product to MKL. Where oneDNN is faster, the loop here
takes its place. oneDNN generates code for each new shape, which takes longer than an expert's product, so the groups
are rounded up to a few sizes.
"""

import torch
from torch import Tensor

from xbackend.kernels.grouped import GroupedKernels, RowGroups
from xbackend.kernels.torch_grouped import TORCH_GROUPED_KERNELS

from . import onednn

_MIN_ROW_STEP = 16
#: There are 2 to this power sizes between one power of two and the next.
_SIZE_BITS = 3


def _round_up_rows(count: int) -> int:
    """Return the next size: a multiple of 16 up to 256, of 32 up to 512, and so on."""
    step = max(_MIN_ROW_STEP, 1 << max(count.bit_length() - 1 - _SIZE_BITS, 0))
    return count + -count % step


def _take_rows(tensor: Tensor, start: int, count: int) -> Tensor:
    """Return `count` rows from `start` on, with zeros for those beyond the tensor's end."""
    rows = tensor[start : start + count]
    if len(rows) == count:
        return rows
    return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)))


def _multiply(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor | None:
    if not onednn.takes_grouped_products(rows.dtype, weights[0].numel()):
        return TORCH_GROUPED_KERNELS.multiply(rows, weights, groups)

    output = rows.new_empty(len(rows), weights.shape[2])
    start = 0
    for weight, count in zip(weights, groups.host_counts, strict=True):
        if count:
            # The surplus rows are the next group's, and their results are dropped.
            product = onednn.multiply(_take_rows(rows, start, _round_up_rows(count)), weight)
            output[start : start + count] = product[:count]
        start += count
    return output


def _sum_outer_products(left: Tensor, right: Tensor, groups: RowGroups) -> Tensor | None:
    if not onednn.takes_grouped_products(left.dtype, left.shape[1] * right.shape[1]):
        return TORCH_GROUPED_KERNELS.sum_outer_products(left, right, groups)

    sums = left.new_empty(len(groups.counts), left.shape[1], right.shape[1])
    start = 0
    for group_sum, count in zip(sums, groups.host_counts, strict=True):
        if count:
            # oneDNN needs a copy of the transpose anyway. Zeros in it cancel the surplus rows of the other matrix.
            size = _round_up_rows(count)
            columns = _take_rows(left, start, size).T.clone(memory_format=torch.contiguous_format)
            columns[:, count:] = 0
            group_sum.copy_(onednn.multiply(columns, _take_rows(right, start, size)))
        start += count
    return sums


GROUPED_KERNELS = GroupedKernels(multiply=_multiply, sum_outer_products=_sum_outer_products)
