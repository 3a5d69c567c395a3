"""Grouped products by torch's `grouped_mm`, for the CPU and CUDA backends.

On Hopper and Blackwell GPUs, in bf16, that is one kernel. Elsewhere torch fetches the groups' sizes, and loops in C++.
"""

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.kernels.grouped import GroupedKernels, RowGroups

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: The GPU's kernel gives each group a thread of one block.
_MAX_GROUPS = 1023
_ADDRESS_ALIGNMENT = 16


def _grouped_mm(left: Tensor, right: Tensor, groups: RowGroups) -> Tensor | None:
    # torch 2.9 has no public `grouped_mm`.
    if not hasattr(functional, "grouped_mm") or left.dtype not in _DTYPES or len(groups.counts) > _MAX_GROUPS:
        return None
    return functional.grouped_mm(_align_address(left), _align_address(right), offs=groups.ends)


def _align_address(tensor: Tensor) -> Tensor:
    """Copy a tensor whose address the kernel would refuse, such as a weight that is a view of a flat buffer."""
    if tensor.data_ptr() % _ADDRESS_ALIGNMENT:
        return tensor.clone()
    return tensor


def _sum_outer_products(left: Tensor, right: Tensor, groups: RowGroups) -> Tensor | None:
    # With these layouts, and with no others, the GPU's kernel takes groups of any size.
    return _grouped_mm(left.T, right, groups)


TORCH_GROUPED_KERNELS = GroupedKernels(multiply=_grouped_mm, sum_outer_products=_sum_outer_products)
