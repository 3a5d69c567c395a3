"""Estimates an update's time: the device's work, each axis' collectives, and the pipeline's bubble.

- A *unit* is the model's input layers, one transformer block, or its output layers. A `PlannedStage` is the units of
  one pipeline rank, and a `UnitGroup` is `count` consecutive units of equal cost.
- An `OperatorCost` is the traced work of one pass: FLOPs, bytes of memory traffic, launches, and the bytes that tensor
  parallelism (`tensor_parallel_bytes`) and context parallelism (`attention_io_bytes`) exchange.
- A `Footprint` is the engine's estimate of its data-parallel traffic (`ring_bytes_*`) and its copies to and from the
  host (`host_bytes_*`).
- An `AxisGroup` models the process group of one kind of parallelism, and turns bytes into seconds.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from xbackend.hardware.table import Hardware, Precision
from xbackend.job.footprint import Footprint, gradient_bytes, working_bytes
from xbackend.job.schema import Job
from xbackend.kernels.tracer import OperatorCost
from xbackend.planner.network import AxisGroup
from xbackend.planner.stages import MicroBatchSeconds, PlannedStage, UnitGroup

#: The share of its rated bandwidth that a device's memory reaches.
MEMORY_SHARE = 0.8
#: The fraction of a collective's time that is hidden while computation overlaps it.
_OVERLAP_SHARE = 0.8
#: The time that a rank waits for stragglers at the collectives of TP or CP, as a fraction of its compute time.
_GROUP_WAITING_SHARE = 0.05
#: The time that a pipeline stage waits for its neighbours, as a fraction of its compute time.
_PIPELINE_WAITING_SHARE = 0.08

#: Ulysses context parallelism exchanges queries, keys, values and the result.
_ALL_TO_ALLS_PER_ATTENTION = 4
#: A unit with sharded weights gathers them for both passes, and scatters its gradients.
_COLLECTIVES_PER_SHARDED_UNIT = 3
#: An update scatters the gradients, and gathers the new weights.
_COLLECTIVES_PER_UPDATE = 2

#: The memory traffic of an update per element: AdamW's own, the gradient norm, clipping, and the copy of the master.
_UPDATE_BYTES = 28 + 4 + 8 + 6
#: The further traffic of a moving average of the weights.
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
    ranks_per_node: int


class _StageSeconds(NamedTuple):
    """A stage's time: the first three parts for each micro-batch, and the last two once per update."""

    work: MicroBatchSeconds
    #: Sending to the neighbouring stages, and waiting for them.
    pipeline: float
    #: Gathering sharded or offloaded weights, and scattering their gradients.
    sharding: float
    gradient_reduction: float
    optimizer: float

    @property
    def per_micro_batch(self) -> float:
        return sum((*self.work, self.pipeline, self.sharding))

    @property
    def per_update(self) -> float:
        return self.gradient_reduction + self.optimizer


def step_time(
    job: Job, hardware: Hardware, *, stages: list[PlannedStage], footprints: dict[PlannedStage, Footprint]
) -> StepTime:
    """Estimate one update. `stages` has each pipeline rank's stage, and `footprints` the engine's needs for each."""
    seconds_by_stage = _time_stages(job, hardware, footprints)
    micro_batch_seconds = {stage: seconds.per_micro_batch for stage, seconds in seconds_by_stage.items()}
    slowest_stage = max(micro_batch_seconds, key=micro_batch_seconds.__getitem__)
    slowest = seconds_by_stage[slowest_stage]
    slowest_to_update = max(seconds_by_stage.values(), key=lambda seconds: seconds.per_update)

    # While the pipeline fills and drains, each of the other stages runs one micro-batch alone.
    through_all_stages = sum(micro_batch_seconds[stage] for stage in stages)
    bubble = (through_all_stages - micro_batch_seconds[slowest_stage]) / job.parallel.virtual_stages

    micro_batches = job.micro_batches
    return StepTime(
        compute=micro_batches * slowest.work.compute,
        recompute=micro_batches * slowest.work.recompute,
        tensor_parallel=micro_batches * slowest.work.tensor_parallel,
        context_parallel=micro_batches * slowest.work.context_parallel,
        pipeline=micro_batches * slowest.pipeline + bubble,
        data_parallel=micro_batches * slowest.sharding + slowest_to_update.gradient_reduction,
        optimizer=slowest_to_update.optimizer,
    )


def _time_stages(
    job: Job, hardware: Hardware, footprints: dict[PlannedStage, Footprint]
) -> dict[PlannedStage, _StageSeconds]:
    """Estimate the time of each distinct stage, including its pipeline, data-parallel and optimizer costs.

    The time per micro-batch is cached in `stage.cached_seconds`, because many layouts share a stage.
    """
    parallel = job.parallel
    ranks_per_node = hardware.ranks_per_node(job)
    replicas = AxisGroup(
        size=job.dp * parallel.cp, stride=parallel.tp, hardware=hardware, ranks_per_node=ranks_per_node
    )
    ranks_per_stage = job.world_size // parallel.pp
    pipeline = AxisGroup(size=parallel.pp, stride=ranks_per_stage, hardware=hardware, ranks_per_node=ranks_per_node)
    settings = _ComputeSettings(
        precision=job.train.precision,
        accumulation_bytes=working_bytes(job) + 2 * gradient_bytes(job),
        is_recompute_selective=job.memory.recompute == "selective",
        tp=parallel.tp,
        cp=parallel.cp,
        ranks_per_node=ranks_per_node,
    )
    # Every boundary carries the same streams. Each virtual stage sends them forward, and their gradients back.
    boundary_bytes = next(iter(footprints)).boundary_bytes
    sending = 2 * parallel.virtual_stages * pipeline.send_seconds(boundary_bytes)

    seconds_by_stage = {}
    for stage, footprint in footprints.items():
        if settings not in stage.cached_seconds:
            stage.cached_seconds[settings] = _time_micro_batch(hardware, settings, stage)
        work = stage.cached_seconds[settings]
        busy = work.compute + work.recompute
        waiting = _PIPELINE_WAITING_SHARE * busy if parallel.pp > 1 else 0.0

        collectives = _COLLECTIVES_PER_SHARDED_UNIT * sum(group.count for group in stage.unit_groups)
        gathering = replicas.collective_seconds(footprint.ring_bytes_per_micro_batch, collectives=collectives)
        host_transfers = _host_transfer_seconds(hardware, footprint.host_bytes_per_micro_batch)

        reduction = replicas.collective_seconds(footprint.ring_bytes_per_update, collectives=_COLLECTIVES_PER_UPDATE)
        if footprint.overlaps_update_collectives:
            reduction = _exposed_seconds(reduction, overlapping_compute=busy)

        seconds_by_stage[stage] = _StageSeconds(
            work=work,
            pipeline=sending + waiting,
            sharding=_exposed_seconds(gathering, overlapping_compute=busy) + host_transfers,
            gradient_reduction=reduction,
            optimizer=_optimizer_seconds(job, hardware, footprint.updated_numel),
        )
    return seconds_by_stage


def _time_micro_batch(hardware: Hardware, settings: _ComputeSettings, stage: PlannedStage) -> MicroBatchSeconds:
    """Estimate a stage's forward and backward pass over one micro-batch, with the collectives of TP and CP."""
    per_node = settings.ranks_per_node
    tp_group = AxisGroup(size=settings.tp, stride=1, hardware=hardware, ranks_per_node=per_node)
    cp_group = AxisGroup(size=settings.cp, stride=settings.tp, hardware=hardware, ranks_per_node=per_node)

    compute = 0.0
    recompute = 0.0
    tensor_parallel = 0.0
    context_parallel = 0.0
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
            tensor_parallel += group.count * rings
            context_parallel += group.count * all_to_alls

    waiting = _GROUP_WAITING_SHARE * (compute + recompute)
    if settings.tp > 1:
        tensor_parallel += waiting
    if settings.cp > 1:
        context_parallel += waiting
    return MicroBatchSeconds(
        compute=compute, recompute=recompute, tensor_parallel=tensor_parallel, context_parallel=context_parallel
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
    return collective - _OVERLAP_SHARE * min(collective, overlapping_compute)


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
    return hardware.memory_gbps * 1e9 * MEMORY_SHARE


def _host_transfer_seconds(hardware: Hardware, transferred_bytes: float) -> float:
    return transferred_bytes / (hardware.host_gbps * 1e9)
