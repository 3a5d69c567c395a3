"""A stage under torch's pipeline schedules."""

import torch
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from xbackend.engines.mesh.compat import WITHOUT_OUTPUTS, make_schedule
from xbackend.engines.stage import Stage


class Pipeline:
    def __init__(self, stage: Stage, group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        self._stage, self._group, self._device, self._dtype = stage, group, device, dtype
        self._current: tuple[tuple[int, int, bool], PipelineScheduleSingle] | None = None

    def run(self, micro_batches: int, elements: int, training: bool) -> None:
        # A schedule keeps the shapes of its first step, and another size would abort the process.
        key = (micro_batches, elements, training)
        if self._current is None or self._current[0] != key:
            self._current = key, self._schedule(*key)
        # Stages read their own queues, so torch gets placeholders to cut into micro-batches.
        placeholders = torch.zeros(micro_batches, device=self._device)
        self._current[1].step(*[placeholders] * self._stage.is_first, target=placeholders, **WITHOUT_OUTPUTS)

    def _schedule(self, micro_batches: int, elements: int, training: bool) -> PipelineScheduleSingle:
        stage, stages = self._stage, self._group.size()
        # Given the shapes, torch makes no trial pass to find them, which would use up a queued micro-batch.
        packed = torch.empty(elements, 1, 1, dtype=self._dtype, device="meta", requires_grad=training)
        inputs = torch.empty(1, device="meta") if stage.is_first else packed
        outputs = torch.empty((), device="meta", requires_grad=training) if stage.is_last else packed
        driven = PipelineStage(stage, self._group.rank(), stages, self._device, inputs, outputs, group=self._group)
        kind = Schedule1F1B if training and micro_batches >= stages else ScheduleGPipe
        return make_schedule(kind, driven, micro_batches, (lambda loss, _: loss) if training else None)
