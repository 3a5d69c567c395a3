"""Running a pipeline stage under torch's pipeline schedules."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from xbackend.engines.stage import Stage
from xbackend.libraries.torch_pipelining_compat import get_step_options, make_schedule

_STEP_OPTIONS = get_step_options()


class _ScheduleKey(NamedTuple):
    """The settings that a schedule is built for, and cannot change afterwards."""

    micro_batches: int
    #: The size of the tensor that crosses between stages.
    packed_elements: int
    training: bool


class Pipeline:
    """Runs this rank's stage, together with the other ranks of `group`."""

    def __init__(self, stage: Stage, group: ProcessGroup, *, device: torch.device, dtype: torch.dtype) -> None:
        self._stage = stage
        self._group = group
        self._device = device
        self._dtype = dtype
        self._schedule: PipelineScheduleSingle | None = None
        self._schedule_key: _ScheduleKey | None = None

    def run(self, micro_batches: int, packed_elements: int, *, training: bool) -> None:
        """Run the micro-batches that the stage has queued, and in training their backward passes too."""
        # A schedule keeps the shapes of its first step, and a tensor of another size would abort the process.
        key = _ScheduleKey(micro_batches, packed_elements, training)
        if self._schedule is None or key != self._schedule_key:
            self._schedule = self._build_schedule(key)
            self._schedule_key = key

        # The stages read their own queues, so torch gets placeholders to cut into micro-batches.
        placeholders = torch.zeros(micro_batches, device=self._device)
        if self._stage.is_first:
            self._schedule.step(placeholders, target=placeholders, **_STEP_OPTIONS)
        else:
            self._schedule.step(target=placeholders, **_STEP_OPTIONS)

    def _build_schedule(self, key: _ScheduleKey) -> PipelineScheduleSingle:
        """Build a 1F1B schedule, or a GPipe one for an evaluation or for fewer micro-batches than stages."""
        stages = self._group.size()

        # Without examples, torch would run a trial pass to find the shapes, and so use up a queued micro-batch.
        packed = torch.empty(key.packed_elements, 1, 1, dtype=self._dtype, device="meta", requires_grad=key.training)
        placeholder = torch.empty(1, device="meta")
        loss = torch.empty((), device="meta", requires_grad=key.training)
        pipeline_stage = PipelineStage(
            self._stage,
            stage_index=self._group.rank(),
            num_stages=stages,
            device=self._device,
            input_args=placeholder if self._stage.is_first else packed,
            output_args=loss if self._stage.is_last else packed,
            group=self._group,
        )

        can_use_1f1b = key.training and key.micro_batches >= stages
        return make_schedule(
            Schedule1F1B if can_use_1f1b else ScheduleGPipe,
            pipeline_stage,
            micro_batches=key.micro_batches,
            loss_function=_output_as_loss if key.training else None,
        )


def _output_as_loss(output: Tensor, target: Tensor) -> Tensor:
    """The schedule's loss function. The last stage returns the loss already."""
    return output
