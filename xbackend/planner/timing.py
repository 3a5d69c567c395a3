"""An update's time: the device's work, each axis' collectives on the real topology, and the pipeline's bubble."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from xbackend.hardware.table import Hardware, Precision
from xbackend.job.footprint import Footprint, gradient_bytes, working_bytes
from xbackend.job.schema import Job
from xbackend.kernels.tracer import OperatorCost
from xbackend.planner.stages import PlannedStage

#: The shares of their rated speeds that memory and links reach.
MEMORY_SHARE, LINK_SHARE = 0.8, 0.8
#: Of a collective that runs beside computation, the share that costs no time.
_OVERLAP = 0.8
#: The share of its work that a rank waits for a slower one: at the collectives of TP or CP, and between stages.
_GROUP_WAITING, _PIPELINE_WAITING = 0.05, 0.08
#: Per step of a ring, inside a node and between nodes.
_LINK_SECONDS, _NETWORK_SECONDS = 3e-6, 1e-5
#: Per element that AdamW updates: its master, gradient and moments, the norm and clipping, and the copy back.
_UPDATE_BYTES = 28 + 4 + 8 + 6
#: Elements per second and rank, of AdamW on the host.
_HOST_UPDATES = 5e8


@dataclass(frozen=True)
class StepTime:
    """Seconds on the slowest stage. Collectives count as far as they are not hidden."""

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


class _Setting(NamedTuple):
    """All else of a job that a stage's own time depends on."""

    precision: Precision
    #: Per weight, to add its gradient to the sum.
    accumulated_bytes: int
    keeps_attention: bool
    tp: int
    cp: int
    per_node: int


@dataclass(frozen=True)
class _Axis:
    """Ranks that are `stride` apart."""

    ranks: int
    stride: int
    hardware: Hardware
    per_node: int

    @property
    def _in_node(self) -> int:
        return min(self.ranks, max(self.per_node // self.stride, 1))

    def _rate(self, is_ring: bool) -> float:
        hardware, together = self.hardware, self._in_node
        # Without a switch, a device has one link to each neighbour, so a small group leaves most of them idle.
        used = (together - 1) / max(hardware.devices_per_node - 1, 1) if hardware.topology == "mesh" else 1
        rates = [hardware.link_gbps * min(used, 1)] * (together > 1)
        if together < self.ranks:
            # Rings leave a node through the adapters of all its members.
            rates.append(hardware.network_gbps * (together if is_ring else 1))
        return min(rates) * 1e9 * LINK_SHARE

    def seconds(self, size: float, passes: float, is_ring: bool = True) -> float:
        """For `size` bytes in all, in so many all-gathers, reduce-scatters or all-to-alls."""
        if self.ranks == 1 or not size:
            return 0
        nodes = self.ranks / self._in_node
        latency = (self._in_node - 1) * _LINK_SECONDS + math.log2(nodes) * _NETWORK_SECONDS
        return size * (1 - 1 / self.ranks) / self._rate(is_ring) + passes * latency

    def sending(self, size: float) -> float:
        """To a neighbour, of which some are on other nodes if any is."""
        pair = _Axis(2, self.stride if self._in_node == self.ranks else self.per_node, self.hardware, self.per_node)
        return pair.seconds(2 * size, 1, is_ring=False) if self.ranks > 1 else 0


def step_time(
    job: Job, hardware: Hardware, stages: list[PlannedStage], footprints: dict[PlannedStage, Footprint]
) -> StepTime:
    parallel, rounds, per_node = job.parallel, job.micro_batches, hardware.ranks_per_node(job)
    data = _Axis(job.dp * parallel.cp, parallel.tp, hardware, per_node)
    pipeline = _Axis(parallel.pp, job.world_size // parallel.pp, hardware, per_node)
    setting = _Setting(
        job.train.precision,
        working_bytes(job) + 2 * gradient_bytes(job),
        job.memory.recompute == "selective",
        parallel.tp,
        parallel.cp,
        per_node,
    )
    per_round: dict[PlannedStage, tuple[float, ...]] = {}
    per_update: list[tuple[float, float]] = []
    for stage, footprint in footprints.items():
        if (own := stage.seconds.get(setting)) is None:
            own = stage.seconds[setting] = _stage_seconds(hardware, setting, stage)
        busy, units = own[0] + own[1], sum(stretch.count for stretch in stage.stretches)
        sharding = _exposed(data.seconds(footprint.ring_bytes_per_round, 3 * units), busy)
        sharding += footprint.host_bytes_per_round / (hardware.host_gbps * 1e9)
        sending = 2 * parallel.virtual_stages * pipeline.sending(stage.crossing)
        per_round[stage] = (*own, sending + _PIPELINE_WAITING * busy * (parallel.pp > 1), sharding)
        reducing = _exposed(data.seconds(footprint.ring_bytes_per_update, 2), busy * footprint.overlaps)
        per_update.append((reducing, _update_seconds(job, hardware, footprint)))
    totals = {stage: sum(parts) for stage, parts in per_round.items()}
    slowest = max(totals, key=totals.__getitem__)
    compute, recompute, over_tensor, over_context, sending, sharding = (rounds * part for part in per_round[slowest])
    # While the pipeline fills and drains, every other stage runs once alone.
    bubble = (sum(map(totals.__getitem__, stages)) - totals[slowest]) / parallel.virtual_stages
    reducing, updating = max(per_update, key=sum)
    return StepTime(compute, recompute, over_tensor, over_context, sending + bubble, sharding + reducing, updating)


def _stage_seconds(hardware: Hardware, setting: _Setting, stage: PlannedStage) -> tuple[float, ...]:
    """Of one micro-batch: computing, recomputing, and the collectives of TP and of CP."""
    tensor = _Axis(setting.tp, 1, hardware, setting.per_node)
    context = _Axis(setting.cp, setting.tp, hardware, setting.per_node)
    compute = recompute = over_tensor = over_context = 0.0
    for stretch in stage.stretches:
        passes, count = stretch.passes, stretch.count
        again = passes.forward if stretch.is_recomputed else OperatorCost()
        again = replace(again, attention_flops=0) if setting.keeps_attention else again
        accumulating = OperatorCost(moved_bytes=stretch.weights.trained * setting.accumulated_bytes)
        compute += count * sum(
            _seconds(hardware, setting.precision, w) for w in (passes.forward, passes.backward, accumulating)
        )
        compute += count * 2 * stretch.is_swapped * stretch.weights.frozen_bytes / (hardware.host_gbps * 1e9)
        recompute += count * _seconds(hardware, setting.precision, again)
        for work in (passes.forward, passes.backward, again):
            over_tensor += count * tensor.seconds(work.ring_bytes, work.ring_passes)
            over_context += count * context.seconds(work.attention_bytes, 4, is_ring=False)
    waiting = _GROUP_WAITING * (compute + recompute)
    return compute, recompute, over_tensor + waiting * (setting.tp > 1), over_context + waiting * (setting.cp > 1)


def _exposed(collective: float, beside: float) -> float:
    return collective - _OVERLAP * min(collective, beside)


def _seconds(hardware: Hardware, precision: Precision, work: OperatorCost) -> float:
    """Products are bound by arithmetic or their operands, the rest by memory, and all by the launching host."""
    peak, bandwidth = hardware.peak_flops(precision), hardware.memory_gbps * 1e9 * MEMORY_SHARE
    products = max(work.matmul_flops / (peak * hardware.matmul_share), work.matmul_bytes / bandwidth)
    on_device = products + work.attention_flops / (peak * hardware.attention_share) + work.moved_bytes / bandwidth
    return max(on_device, work.operators * hardware.launch_microseconds * 1e-6)


def _update_seconds(job: Job, hardware: Hardware, footprint: Footprint) -> float:
    if job.memory.offload_optimizer:
        return footprint.updated * (1 / _HOST_UPDATES + (4 + working_bytes(job)) / (hardware.host_gbps * 1e9))
    return footprint.updated * (_UPDATE_BYTES + 12 * bool(job.ema)) / (hardware.memory_gbps * 1e9 * MEMORY_SHARE)
