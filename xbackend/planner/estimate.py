"""The estimate for one layout of a job."""

import functools
from dataclasses import dataclass

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.engine_spec import engine_spec
from xbackend.job.footprint import Footprint
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.modeling.loading import load_family
from xbackend.planner.memory import StageMemory, stage_memory
from xbackend.planner.stages import Key, PlannedStage, planned_stages
from xbackend.planner.timing import StepTime, step_time
from xbackend.planner.trace import ModelTrace
from xbackend.planner.workload import largest_sample
from xbackend.spec.registry import backend_spec

#: With less than this share of a device's memory to spare, the estimate's own error decides whether a layout fits.
MARGIN = 0.05


@dataclass(frozen=True)
class Estimate:
    #: With its layout settled.
    job: Job
    hardware: Hardware
    planned: list[PlannedStage]
    footprints: dict[PlannedStage, Footprint]

    def _memory(self, rank: int) -> StageMemory:
        return stage_memory(self.job, self.hardware, self.planned[rank], rank, self.footprints[self.planned[rank]])

    @property
    def stages(self) -> list[StageMemory]:
        return list(map(self._memory, range(len(self.planned))))

    @functools.cached_property
    def fullest(self) -> StageMemory:
        """Of stages that are alike, the earliest has the most micro-batches under way."""
        return max((self._memory(self.planned.index(stage)) for stage in self.footprints), key=lambda own: own.total)

    @property
    def capacity(self) -> float:
        """The bytes that a rank may take."""
        sharing = self.hardware.ranks_per_node(self.job) if self.hardware.is_memory_shared else 1
        return self.hardware.memory_gib * GIB / sharing

    @property
    def fits(self) -> bool:
        return self.fullest.total <= self.capacity

    @property
    def is_tight(self) -> bool:
        return (1 - MARGIN) * self.capacity < self.fullest.total <= self.capacity

    @functools.cached_property
    def time(self) -> StepTime:
        return step_time(self.job, self.hardware, self.planned, self.footprints)

    @property
    def mfu(self) -> float:
        """Without recompute."""
        job = self.job
        flops = sum(stretch.count * stretch.passes.model_flops for stage in self.planned for stretch in stage.stretches)
        per_second = flops * job.micro_batches / job.parallel.pp / self.time.total
        return per_second / self.hardware.peak_flops(job.train.precision)


class Estimator:
    """For the layouts of one job on one kind of device. It traces the model once per degree of tensor parallelism."""

    def __init__(self, job: Job, model: ResolvedModel, hardware: Hardware) -> None:
        self.hardware, self._job, self._spec = hardware.set_for(job), job, backend_spec(hardware.platform)
        self._family = load_family(model, job.train.precision)
        self._sample = largest_sample(job, model, self._family)
        self._traces: dict[tuple[int, bool], ModelTrace] = {}
        self._stages: dict[object, list[PlannedStage]] = {}
        self.tokens = next(iter(self._family.stream_shapes(self._family.make_batch([self._sample])).values()))[1]

    def __call__(self, job: Job) -> Estimate:
        """For a settled job."""
        hardware, engine, split = (
            self.hardware,
            engine_spec(job.parallel.engine),
            (job.parallel.tp, job.parallel.sequence_parallel),
        )
        if split not in self._traces:
            self._traces[split] = ModelTrace(
                job, self._family, hardware, self._sample, self._job.train.micro_batch_size
            )
        if (key := (split, Key.of(job))) not in self._stages:
            self._stages[key] = planned_stages(self._traces[split], key[1])
        stages = self._stages[key]
        footprints = {stage: engine.footprint(job, stage.holding, self._spec) for stage in dict.fromkeys(stages)}
        return Estimate(job, hardware, stages, footprints)
