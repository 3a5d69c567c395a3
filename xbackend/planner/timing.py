"""Estimates the time of one optimizer update: computation, collectives and the pipeline bubble.

Computation is timed with a roofline model of the traced operators. The traffic of TP, CP and EP also comes from the
trace, and data-parallel and offloading traffic from the engine's `Footprint`.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from xbackend.hardware.table import Hardware, Precision
from xbackend.job.footprint import Footprint, count_expert_replicas, gradient_bytes, working_bytes
from xbackend.job.schema import Job
from xbackend.kernels.tracer import OperatorCost
from xbackend.planner.network import AxisGroup
from xbackend.planner.stages import PlannedStage, UnitGroup

#: The fraction of its rated bandwidth that a device's memory reaches.
MEMORY_EFFICIENCY = 0.8
#: The fraction of a collective's time that is hidden while computation overlaps it.
_OVERLAP_FRACTION = 0.8
#: The time that a rank waits for stragglers at the collectives of TP, CP or EP, as a fraction of its compute time.
_GROUP_WAITING_FRACTION = 0.05
#: The time that a pipeline stage waits for its neighbours, as a fraction of its compute time.
_PIPELINE_WAITING_FRACTION = 0.08

#: Ulysses context parallelism exchanges queries, keys, values and the result.
_ALL_TO_ALLS_PER_ATTENTION = 4
#: A block with sharded weights all-gathers them for both passes, and reduce-scatters its gradients.
_COLLECTIVES_PER_SHARDED_UNIT = 3
#: An update scatters the gradients, and gathers the new weights.
_COLLECTIVES_PER_UPDATE = 2

#: The bytes per element that an update reads and writes: AdamW (28), the gradient norm (4), clipping (8), and copying
#: the fp32 master weight to the model (6).
_UPDATE_BYTES = 28 + 4 + 8 + 6
#: The additional bytes per element for a moving average of the weights.
_EMA_UPDATE_BYTES = 12
_FP32_BYTES = 4
#: The speed of AdamW on the host, per rank.
_HOST_ELEMENTS_PER_SECOND = 5e8


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """The seconds of one update on the slowest stage. Communication hidden by computation is not counted."""

    compute: float
    recompute: float
    tensor_parallel: float
    context_parallel: float
    expert_parallel: float
    pipeline: float
    data_parallel: float
    optimizer: float

    @property
    def total(self) -> float:
        return math.fsum(vars(self).values())


class _ComputeSettings(NamedTuple):
    """The job's settings that affect a stage's time per micro-batch. This record is the key of that time's cache."""

    precision: Precision
    #: The memory traffic, per trained element, of adding a gradient to the accumulated one.
    accumulation_bytes: int
    is_recompute_selective: bool
    tp: int
    cp: int
    ep: int
    ranks_per_node: int

    @classmethod
    def from_job(cls, job: Job, hardware: Hardware) -> "_ComputeSettings":
        return cls(
            precision=job.train.precision,
            accumulation_bytes=working_bytes(job) + 2 * gradient_bytes(job),
            is_recompute_selective=job.memory.recompute == "selective",
            tp=job.parallel.tp,
            cp=job.parallel.cp,
            ep=job.parallel.ep,
            ranks_per_node=hardware.ranks_per_node(job),
        )


class _PassSeconds(NamedTuple):
    """The time of a stage's forward and backward pass over one micro-batch, with the collectives of TP, CP and EP."""

    compute: float
    recompute: float
    tensor_parallel: float
    context_parallel: float
    expert_parallel: float


class _StageSeconds(NamedTuple):
    """A stage's time. The first three parts are paid for each micro-batch, and the last two once per update."""

    passes: _PassSeconds
    #: Sending to the neighbouring stages, and waiting for them.
    pipeline: float
    #: Gathering sharded or offloaded weights, and scattering their gradients.
    sharding: float
    gradient_reduction: float
    optimizer: float

    @property
    def per_micro_batch(self) -> float:
        return sum((*self.passes, self.pipeline, self.sharding))

    @property
    def per_update(self) -> float:
        return self.gradient_reduction + self.optimizer


class StepTimeEstimator:
    """Estimates step times on one kind of device. A search shares one instance, which caches each stage's passes."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._pass_seconds: dict[tuple[PlannedStage, _ComputeSettings], _PassSeconds] = {}

    def estimate(self, job: Job, stages: list[PlannedStage], footprints: dict[PlannedStage, Footprint]) -> StepTime:
        """Estimate one update. `stages` has an entry per pipeline rank, and `footprints` one per distinct stage."""
        settings = _ComputeSettings.from_job(job, self._hardware)
        # All stage boundaries carry the same activations.
        send_seconds = _pipeline_send_seconds(job, self._hardware, stages[0].boundary_bytes)

        seconds_by_stage = {}
        for stage, footprint in footprints.items():
            if (stage, settings) not in self._pass_seconds:
                self._pass_seconds[stage, settings] = _time_passes(self._hardware, settings, stage)
            passes = self._pass_seconds[stage, settings]
            seconds_by_stage[stage] = _time_stage(
                job, self._hardware, stage=stage, footprint=footprint, passes=passes, send_seconds=send_seconds
            )
        return _combine_stages(job, stages, seconds_by_stage)


def _combine_stages(
    job: Job, stages: list[PlannedStage], seconds_by_stage: dict[PlannedStage, _StageSeconds]
) -> StepTime:
    """Return the time of an update: all micro-batches on the slowest stage, the bubble, and the optimizer step."""
    micro_batch_seconds = {stage: seconds.per_micro_batch for stage, seconds in seconds_by_stage.items()}
    slowest_stage = max(micro_batch_seconds, key=micro_batch_seconds.__getitem__)
    slowest = seconds_by_stage[slowest_stage]
    slowest_to_update = max(seconds_by_stage.values(), key=lambda seconds: seconds.per_update)

    # While the pipeline fills and drains, each of the other stages runs one micro-batch alone.
    through_all_stages = sum(micro_batch_seconds[stage] for stage in stages)
    bubble = (through_all_stages - micro_batch_seconds[slowest_stage]) / job.parallel.virtual_stages

    micro_batches = job.micro_batches
    return StepTime(
        compute=micro_batches * slowest.passes.compute,
        recompute=micro_batches * slowest.passes.recompute,
        tensor_parallel=micro_batches * slowest.passes.tensor_parallel,
        context_parallel=micro_batches * slowest.passes.context_parallel,
        expert_parallel=micro_batches * slowest.passes.expert_parallel,
        pipeline=micro_batches * slowest.pipeline + bubble,
        data_parallel=micro_batches * slowest.sharding + slowest_to_update.gradient_reduction,
        optimizer=slowest_to_update.optimizer,
    )


def _pipeline_send_seconds(job: Job, hardware: Hardware, boundary_bytes: float) -> float:
    """Return the time per micro-batch in which a rank's virtual stages send activations forward and gradients back."""
    parallel = job.parallel
    ranks_per_stage = job.world_size // parallel.pp
    pp_group = AxisGroup(
        size=parallel.pp, stride=ranks_per_stage, hardware=hardware, ranks_per_node=hardware.ranks_per_node(job)
    )
    return 2 * parallel.virtual_stages * pp_group.send_seconds(boundary_bytes)


def _time_stage(
    job: Job,
    hardware: Hardware,
    *,
    stage: PlannedStage,
    footprint: Footprint,
    passes: _PassSeconds,
    send_seconds: float,
) -> _StageSeconds:
    """Add a stage's pipeline, data-parallel and optimizer costs to the time of its passes."""
    parallel = job.parallel
    per_node = hardware.ranks_per_node(job)
    dp_group = AxisGroup(size=job.dp * parallel.cp, stride=parallel.tp, hardware=hardware, ranks_per_node=per_node)
    expert_replicas = AxisGroup(
        size=count_expert_replicas(job), stride=parallel.ep, hardware=hardware, ranks_per_node=per_node
    )
    busy = passes.compute + passes.recompute
    waiting = _PIPELINE_WAITING_FRACTION * busy if parallel.pp > 1 else 0.0

    collectives = _COLLECTIVES_PER_SHARDED_UNIT * sum(group.count for group in stage.unit_groups)
    gathering = dp_group.collective_seconds(footprint.ring_bytes_per_micro_batch, collectives=collectives)
    gathering += expert_replicas.collective_seconds(
        footprint.expert_ring_bytes_per_micro_batch, collectives=collectives
    )
    host_transfers = _host_transfer_seconds(hardware, footprint.host_bytes_per_micro_batch)

    reduction = dp_group.collective_seconds(footprint.ring_bytes_per_update, collectives=_COLLECTIVES_PER_UPDATE)
    reduction += expert_replicas.collective_seconds(
        footprint.expert_ring_bytes_per_update, collectives=_COLLECTIVES_PER_UPDATE
    )
    if footprint.overlaps_update_collectives:
        reduction = _exposed_seconds(reduction, overlapping_compute=busy)

    return _StageSeconds(
        passes=passes,
        pipeline=send_seconds + waiting,
        sharding=_exposed_seconds(gathering, overlapping_compute=busy) + host_transfers,
        gradient_reduction=reduction,
        optimizer=_optimizer_seconds(job, hardware, footprint.updated_numel),
    )


def _time_passes(hardware: Hardware, settings: _ComputeSettings, stage: PlannedStage) -> _PassSeconds:
    """Estimate a stage's forward and backward pass over one micro-batch, with the collectives of TP, CP and EP."""
    per_node = settings.ranks_per_node
    tp_group = AxisGroup(size=settings.tp, stride=1, hardware=hardware, ranks_per_node=per_node)
    cp_group = AxisGroup(size=settings.cp, stride=settings.tp, hardware=hardware, ranks_per_node=per_node)
    ep_group = AxisGroup(size=settings.ep, stride=1, hardware=hardware, ranks_per_node=per_node)

    compute = 0.0
    recompute = 0.0
    tensor_parallel = 0.0
    context_parallel = 0.0
    expert_parallel = 0.0
    for group in stage.unit_groups:
        forward = group.profile.forward_cost
        backward = group.profile.backward_cost
        second_forward = _recompute_cost(group, is_selective=settings.is_recompute_selective)
        accumulation = OperatorCost(non_matmul_bytes=group.weights.trainable_numel * settings.accumulation_bytes)

        per_unit = sum(
            _device_seconds(hardware, settings.precision, cost) for cost in (forward, backward, accumulation)
        )
        compute += group.count * per_unit
        if group.is_swapped:
            # A swapped block's frozen weights are fetched for both passes.
            compute += _host_transfer_seconds(hardware, 2 * group.count * group.weights.frozen_bytes)
        recompute += group.count * _device_seconds(hardware, settings.precision, second_forward)

        for cost in (forward, backward, second_forward):
            rings = tp_group.collective_seconds(cost.tensor_parallel_bytes, collectives=cost.ring_passes)
            all_to_alls = cp_group.collective_seconds(
                cost.attention_io_bytes, collectives=_ALL_TO_ALLS_PER_ATTENTION, is_ring=False
            )
            dispatch = ep_group.collective_seconds(
                cost.expert_parallel_bytes, collectives=cost.expert_all_to_alls, is_ring=False
            )
            tensor_parallel += group.count * rings
            context_parallel += group.count * all_to_alls
            expert_parallel += group.count * dispatch

    waiting = _GROUP_WAITING_FRACTION * (compute + recompute)
    if settings.tp > 1:
        tensor_parallel += waiting
    if settings.cp > 1:
        context_parallel += waiting
    if settings.ep > 1:
        expert_parallel += waiting
    return _PassSeconds(
        compute=compute,
        recompute=recompute,
        tensor_parallel=tensor_parallel,
        context_parallel=context_parallel,
        expert_parallel=expert_parallel,
    )


def _recompute_cost(group: UnitGroup, *, is_selective: bool) -> OperatorCost:
    """Return the cost of running one unit's forward pass again. Selective recompute does not repeat attention."""
    if not group.is_recomputed:
        return OperatorCost()
    if is_selective:
        return replace(group.profile.forward_cost, attention_flops=0)
    return group.profile.forward_cost


def _exposed_seconds(collective: float, *, overlapping_compute: float) -> float:
    """Return the seconds of a collective that remain after `overlapping_compute` seconds of work have hidden a part."""
    return collective - _OVERLAP_FRACTION * min(collective, overlapping_compute)


def _device_seconds(hardware: Hardware, precision: Precision, cost: OperatorCost) -> float:
    """Return the time of some operators by a roofline model, or the host's time to launch them if that is longer."""
    peak_flops = hardware.peak_flops(precision)
    bandwidth = _memory_bytes_per_second(hardware)

    products = max(cost.matmul_flops / (peak_flops * hardware.matmul_share), cost.matmul_bytes / bandwidth)
    attention = cost.attention_flops / (peak_flops * hardware.attention_share)
    memory_bound = cost.non_matmul_bytes / bandwidth
    launching = cost.kernel_launches * hardware.launch_microseconds * 1e-6
    return max(products + attention + memory_bound, launching)


def _optimizer_seconds(job: Job, hardware: Hardware, elements: float) -> float:
    """Return the time of the optimizer's step on a rank that updates `elements` weights."""
    if job.memory.offload_optimizer:
        # An fp32 gradient goes to the host, and a weight comes back.
        transfers = _host_transfer_seconds(hardware, _FP32_BYTES + working_bytes(job))
        return elements * (1 / _HOST_ELEMENTS_PER_SECOND + transfers)

    bytes_per_element = _UPDATE_BYTES
    if job.ema:
        bytes_per_element += _EMA_UPDATE_BYTES
    return elements * bytes_per_element / _memory_bytes_per_second(hardware)


def _memory_bytes_per_second(hardware: Hardware) -> float:
    return hardware.memory_gbps * 1e9 * MEMORY_EFFICIENCY


def _host_transfer_seconds(hardware: Hardware, transferred_bytes: float) -> float:
    return transferred_bytes / (hardware.host_gbps * 1e9)
