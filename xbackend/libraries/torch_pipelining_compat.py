"""Makes the pipeline schedules of torch 2.9 behave as those of torch 2.13 do.

The patches use torch's private names. They change single stages and schedules, and never torch's modules or classes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from xbackend.libraries.older_torch import IS_OLDER_TORCH


def get_step_options() -> dict[str, Any]:
    """Return the keywords that stop a schedule's `step` from collecting the last stage's outputs.

    torch 2.9 has no such keyword, and would hand it on to the stage.
    """
    if "return_outputs" in inspect.signature(PipelineScheduleSingle.step).parameters:
        return {"return_outputs": False}
    return {}


def make_schedule(
    schedule_class: type[PipelineScheduleSingle],
    stage: PipelineStage,
    *,
    micro_batches: int,
    loss_function: Callable[[Tensor, Tensor], Tensor] | None,
) -> PipelineScheduleSingle:
    """Build a pipeline schedule that does not scale gradients. On torch 2.9, patch it to behave as later ones do."""
    if not IS_OLDER_TORCH:
        return schedule_class(stage, micro_batches, loss_function, scale_grads=False)

    _patch_handshake_dtype(stage)

    # torch 2.9 refuses fewer micro-batches than stages even for GPipe, which runs them correctly.
    accepted_micro_batches = max(micro_batches, stage.num_stages)
    schedule = schedule_class(stage, accepted_micro_batches, loss_function, scale_grads=False)
    vars(schedule)["_n_microbatches"] = micro_batches

    # torch 2.9 concatenates the last stage's outputs, which fails because they are scalars.
    vars(schedule)["_merge_outputs"] = lambda outputs: None
    return schedule


def _patch_handshake_dtype(stage: PipelineStage) -> None:
    """Make the first exchange between neighbouring stages use float32 on both sides.

    torch 2.9 sends an int64 and receives a float32, at which gloo aborts the process.
    """
    stock_handshake = getattr(stage, "_get_init_p2p_neighbors_ops", None)
    if stock_handshake is None:
        return

    def handshake_in_float32() -> list[dist.P2POp]:
        transfers: list[dist.P2POp] = stock_handshake()
        for transfer in transfers:
            transfer.tensor = transfer.tensor.float()
        return transfers

    vars(stage)["_get_init_p2p_neighbors_ops"] = handshake_in_float32
