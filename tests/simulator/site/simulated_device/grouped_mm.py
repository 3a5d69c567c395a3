"""torch's grouped product on the simulated GPU, in the two forms that have rows sorted by group.

In bf16, Hopper and Blackwell have a kernel, which reads the groups' ends on the device. Elsewhere torch copies the ends
to the host, which waits.
"""

import itertools

import torch

_library = torch.library.Library("aten", "IMPL")
_ALIGNMENT_BYTES = 16


def install():
    """Register this module's function as the simulated GPU's kernel."""
    _library.impl("_grouped_mm", _grouped_mm, "CUDA")


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"grouped_mm {rule}")


def _require_aligned(matrix):
    smaller_stride, larger_stride = sorted(matrix.stride()[-2:])
    _require(smaller_stride == 1, "needs matrices that are contiguous along one dimension")
    _require(larger_stride * matrix.itemsize % _ALIGNMENT_BYTES == 0, "needs strides that are multiples of 16 bytes")
    _require(matrix.data_ptr() % _ALIGNMENT_BYTES == 0, "needs addresses that are multiples of 16 bytes")


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    _require(left.ndim == 2 and bias is None and out_dtype is None, "is simulated only for plain rows")
    _require(offs.device == left.device and offs.dtype == torch.int32, "needs ends of int32 on the device")
    _require_aligned(left)
    _require_aligned(right)

    major, _minor = torch.cuda.get_device_capability()
    has_kernel = left.dtype == torch.bfloat16 and major in (9, 10)
    _require(not has_kernel or len(offs) < 1024, "takes fewer than 1024 groups")
    ends = torch.ops.simulator.host_alias(offs) if has_kernel else offs.cpu()
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *ends.tolist()])]

    # What is not written below stays unset: the rows after the last group, and on Blackwell an empty group's sum.
    if right.ndim == 3:
        output = left.new_empty(len(left), right.shape[2])
        for group, matrix in zip(groups, right, strict=True):
            output[group] = left[group] @ matrix
        return output

    _require(left.stride(0) == 1 and right.stride(1) == 1, "is simulated only in the layouts for groups of any size")
    output = left.new_empty(len(groups), len(left), right.shape[1])
    for index, group in enumerate(groups):
        if group.start < group.stop or not (has_kernel and major == 10):
            output[index] = left[:, group] @ right[group]
    return output
