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
