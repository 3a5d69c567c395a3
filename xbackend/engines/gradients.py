"""Gradient reductions that the engines do themselves, because their libraries' data parallelism does not.

These are the sums over tensor-parallel ranks and over the two pipeline stages that share a tied embedding, and fp32
accumulation for half-precision weights.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from xbackend.backend import Backend
from xbackend.libraries.torch_compat import foreach_copy


def all_reduce_gradients(gradients: Sequence[Tensor], group: ProcessGroup, backend: Backend) -> None:
    """Sum each gradient over the ranks of `group`, in place and with a single collective."""
    flat_gradients = [gradient.view(-1) for gradient in gradients if gradient.numel() > 0]
    if not flat_gradients:
        return
    if len(flat_gradients) == 1:
        backend.all_reduce(flat_gradients[0], group=group)
        return

    summed = backend.all_reduce(torch.cat(flat_gradients), group=group)
    sizes = [len(gradient) for gradient in flat_gradients]
    foreach_copy(flat_gradients, summed.split(sizes))


def make_embedding_group(stages: int, backend: Backend) -> ProcessGroup:
    """Return the group of the first and the last rank of this rank's pipeline, which share a tied embedding.

    Every rank must call this. The ranks must be numbered stage by stage.

    For example, 6 ranks in 3 stages form the groups [0, 4] and [1, 5]. Ranks 2 and 3 are in no group, and must not use
    the result.
    """
    ranks_per_stage = backend.world_size // stages
    last_stage_offset = (stages - 1) * ranks_per_stage
    pairs = [[rank, rank + last_stage_offset] for rank in range(ranks_per_stage)]

    own_group: ProcessGroup
    own_group, _all_groups = dist.new_subgroups_by_enumeration(pairs, backend.group_timeout)
    return own_group


def accumulate_in_fp32(weight: Tensor) -> None:
    """Make the gradients of a half-precision weight add up in fp32."""
    if hasattr(weight, "grad_dtype"):
        weight.grad_dtype = torch.float32
    else:
        weight.register_post_accumulate_grad_hook(_widen_gradient)


def _widen_gradient(weight: Tensor) -> None:
    """Convert a weight's gradient to fp32 on torch 2.9, which has no `grad_dtype`.

    That torch refuses a `grad` of another dtype. But it lets the gradient's data be replaced, and then adds later
    gradients to that data in place.
    """
    assert weight.grad is not None
    weight.grad.data = weight.grad.data.float()
