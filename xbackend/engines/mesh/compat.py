"""torch 2.9's pipeline schedules, made to do what later ones do."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from xbackend.libraries.older_torch import IS_OLDER

#: For a schedule's `step`. Without the option, it would be handed on to the stage.
WITHOUT_OUTPUTS: dict[str, Any] = (
    {"return_outputs": False} if "return_outputs" in inspect.signature(PipelineScheduleSingle.step).parameters else {}
)


def make_schedule(
    kind: type[PipelineScheduleSingle], stage: PipelineStage, micro_batches: int, loss: Callable[..., Any] | None
) -> PipelineScheduleSingle:
    if not IS_OLDER:
        return kind(stage, micro_batches, loss, scale_grads=False)
    _greet_in_one_type(stage)
    # It refuses fewer micro-batches than stages even for GPipe, which runs them well.
    schedule: Any = kind(stage, max(micro_batches, stage.num_stages), loss, scale_grads=False)
    schedule._n_microbatches = micro_batches
    # It would join the last stage's outputs, which are scalars.
    schedule._merge_outputs = lambda outputs: None
    mended: PipelineScheduleSingle = schedule
    return mended


def _greet_in_one_type(stage: Any) -> None:
    """Neighbours first send each other an int64 and receive a float32, at which gloo aborts the process."""
    if (stock := getattr(stage, "_get_init_p2p_neighbors_ops", None)) is None:
        return

    def transfers() -> list[dist.P2POp]:
        found: list[dist.P2POp] = stock()
        for transfer in found:
            transfer.tensor = transfer.tensor.float()
        return found

    stage._get_init_p2p_neighbors_ops = transfers
