"""Estimates the memory and step time of a job under one parallel layout.

A layout is a choice of engine, parallel degrees, ZeRO stage, micro-batch size and recompute mode. A search estimates
thousands of them, so `Estimator` builds the model once per tensor-parallel setting, and caches what layouts share.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.engine_spec import engine_spec
from xbackend.job.footprint import Footprint
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.modeling.loading import load_family
from xbackend.planner.memory import StageMemory, estimate_stage_memory
from xbackend.planner.stages import PlannedStage, StageSettings, plan_stages
from xbackend.planner.timing import StepTime, StepTimeEstimator
from xbackend.planner.trace import MetaModel, ModelTrace
from xbackend.planner.workload import count_tokens, make_largest_sample
from xbackend.spec.registry import backend_spec

#: A layout that leaves less than this fraction of a device's memory free is within the estimate's error of not fitting.
MEMORY_MARGIN = 0.05


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One layout's memory and time. Each figure is computed lazily."""

    #: The job, with every key of its layout filled in and validated.
    job: Job
    hardware: Hardware
    #: The stage of each pipeline rank. Ranks with identical units share one object.
    planned_stages: list[PlannedStage]
    #: What the engine keeps and sends for the weights of each distinct stage.
    footprints: dict[PlannedStage, Footprint]
    time_estimator: StepTimeEstimator

    @property
    def memory_by_rank(self) -> list[StageMemory]:
        """The peak memory of each pipeline rank."""
        return [self._estimate_memory(rank) for rank in range(len(self.planned_stages))]

    @functools.cached_property
    def peak_memory(self) -> StageMemory:
        """The peak memory of the rank that needs the most."""
        # Among ranks with identical stages, the earliest has the most micro-batches in flight.
        earliest_ranks = [self.planned_stages.index(stage) for stage in self.footprints]
        candidates = [self._estimate_memory(rank) for rank in earliest_ranks]
        return max(candidates, key=lambda memory: memory.total)

    @property
    def capacity_bytes(self) -> float:
        """The memory that is available to one rank."""
        device_bytes = self.hardware.memory_gib * GIB
        if self.hardware.is_memory_shared:
            return device_bytes / self.hardware.ranks_per_node(self.job)
        return device_bytes

    @functools.cached_property
    def fits(self) -> bool:
        """Whether the estimated peak memory of every rank is within `capacity_bytes`."""
        return self.peak_memory.total <= self.capacity_bytes

    @property
    def rules_out_larger_micro_batches(self) -> bool:
        """Whether the memory that a larger micro-batch cannot reduce is too much already.

        Gradients and buffers do not count, because an engine may need less of them for fewer micro-batches.
        """
        memory = self.peak_memory
        return memory.weights + memory.optimizer + memory.ema + memory.activations > self.capacity_bytes

    @property
    def barely_fits(self) -> bool:
        """Whether the layout fits, but with less than `MEMORY_MARGIN` of the capacity to spare."""
        return self.fits and self.peak_memory.total > (1 - MEMORY_MARGIN) * self.capacity_bytes

    @functools.cached_property
    def time(self) -> StepTime:
        """The estimated seconds of one optimizer update, broken down by cause."""
        return self.time_estimator.estimate(self.job, self.planned_stages, self.footprints)

    @property
    def mfu(self) -> float:
        """The model FLOPs utilization, in which recompute does not count as work."""
        micro_batch_flops = 0.0
        for stage in self.planned_stages:
            for group in stage.unit_groups:
                micro_batch_flops += group.count * group.profile.model_flops

        flops_per_rank = micro_batch_flops * self.job.micro_batches / self.job.parallel.pp
        return flops_per_rank / self.time.total / self.hardware.peak_flops(self.job.train.precision)

    def _estimate_memory(self, rank: int) -> StageMemory:
        stage = self.planned_stages[rank]
        return estimate_stage_memory(self.job, self.hardware, stage=stage, rank=rank, footprint=self.footprints[stage])


class _BuildSettings(NamedTuple):
    """The keys of a layout that change the model's layers, and so need a separate build."""

    tp: int
    sequence_parallel: bool


class Estimator:
    """Estimates layouts of one job on one kind of device, and reuses its traces of the model between layouts."""

    def __init__(self, job: Job, model: ResolvedModel, hardware: Hardware) -> None:
        self.hardware = hardware.with_tf32_setting(job)
        self._time_estimator = StepTimeEstimator(self.hardware)
        self._backend_spec = backend_spec(hardware.platform)
        self._family = load_family(model, job.train.precision)
        self._sample = make_largest_sample(job, model, self._family)
        self._traced_micro_batch_size = job.train.micro_batch_size
        self._models: dict[_BuildSettings, MetaModel] = {}
        self._traces: dict[tuple[_BuildSettings, int], ModelTrace] = {}
        self._stages: dict[tuple[ModelTrace, StageSettings], list[PlannedStage]] = {}
        #: The tokens of the job's largest sample.
        self.tokens_per_sample = count_tokens(self._family, self._sample)

    def __call__(self, job: Job) -> Estimate:
        """Estimate `job`, which may differ from the estimator's job only in its layout, devices and memory options."""
        stages = self._get_stages(job)
        engine = engine_spec(job.parallel.engine)
        footprints = {}
        for stage in stages:
            if stage not in footprints:
                footprints[stage] = engine.footprint(job, stage.rank_weights, self._backend_spec)
        return Estimate(
            job=job,
            hardware=self.hardware,
            planned_stages=stages,
            footprints=footprints,
            time_estimator=self._time_estimator,
        )

    def _get_stages(self, job: Job) -> list[PlannedStage]:
        """Return the stage of each pipeline rank, cached across layouts that divide the model in the same way."""
        trace = self._get_trace(job)
        settings = StageSettings.from_job(job)
        if (trace, settings) not in self._stages:
            self._stages[trace, settings] = plan_stages(trace, settings)
        return self._stages[trace, settings]

    def _get_trace(self, job: Job) -> ModelTrace:
        """Return the model's trace for the job's tensor, sequence and expert parallelism, and make it on first use."""
        settings = _BuildSettings(job.parallel.tp, job.parallel.sequence_parallel)
        if settings not in self._models:
            self._models[settings] = MetaModel(
                job, self._family, self.hardware, sample=self._sample, micro_batch_size=self._traced_micro_batch_size
            )
        ep = job.parallel.ep
        if (settings, ep) not in self._traces:
            self._traces[settings, ep] = self._models[settings].trace(ep)
        return self._traces[settings, ep]
