"""The gradient sums that data parallelism does not make."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from xbackend.backend import Backend


def sum_over(group: ProcessGroup, gradients: Sequence[Tensor], backend: Backend) -> None:
    """In place, with one collective."""
    flats = [gradient.view(-1) for gradient in gradients if gradient.numel()]
    if len(flats) == 1:
        backend.all_reduce(flats[0], group=group)
    elif flats:
        summed = backend.all_reduce(torch.cat(flats), group=group)
        torch._foreach_copy_(flats, summed.split([len(flat) for flat in flats]))


def pipeline_ends(stages: int, backend: Backend) -> ProcessGroup:
    """The first and last rank of this rank's pipeline, where the stage is the slowest coordinate. All ranks call it."""
    width = backend.world_size // stages
    pairs = [[first, first + (stages - 1) * width] for first in range(width)]
    group: ProcessGroup = dist.new_subgroups_by_enumeration(pairs, backend.group_timeout)[0]
    return group


def accumulate_in_fp32(weight: Tensor) -> None:
    """Have the gradients of a half-precision weight add up in fp32."""
    if hasattr(weight, "grad_dtype"):
        weight.grad_dtype = torch.float32
    else:
        weight.register_post_accumulate_grad_hook(_widen_gradient)


def _widen_gradient(weight: Tensor) -> None:
    """torch 2.9 refuses a `grad` of another type, but lets its data be replaced, and then adds to that in place."""
    assert weight.grad is not None
    weight.grad.data = weight.grad.data.float()
