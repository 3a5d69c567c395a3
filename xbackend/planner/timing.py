"""An update's time: the device's work, each axis' collectives on the real topology, and the pipeline's bubble."""

import math
from dataclasses import astuple, dataclass

from xbackend.job.schema import Job
from xbackend.planner.hardware import Hardware
from xbackend.planner.stages import PlannedStage, Stretch
from xbackend.planner.tensors import Work
from xbackend.spec.footprint import Footprint, gradient_bytes, working_bytes

#: The shares of their rated speeds that memory and links reach.
MEMORY_SHARE, LINK_SHARE = 0.8, 0.7
#: Of a collective that runs beside computation, the share that costs no time.
_OVERLAP = 0.8
#: Per step of a ring, inside a node and between nodes.
_LINK_SECONDS, _NETWORK_SECONDS = 3e-6, 1e-5
#: Per element that AdamW updates: its master, gradient and moments, the gradient's norm and clipping, and the copy back.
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
        return math.fsum(astuple(self))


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
        if self.ranks == 1:
            return 0
        nodes = self.ranks / self._in_node
        latency = (self._in_node - 1) * _LINK_SECONDS + math.log2(nodes) * _NETWORK_SECONDS
        return size * (1 - 1 / self.ranks) / self._rate(is_ring) + passes * latency

    def sending(self, size: float) -> float:
        """To a neighbour, of which some are on other nodes if any is."""
        pair = _Axis(2, self.stride if self._in_node == self.ranks else self.per_node, self.hardware, self.per_node)
        return pair.seconds(2 * size, 1, is_ring=False) if self.ranks > 1 else 0


def step_time(job: Job, hardware: Hardware, stages: list[PlannedStage], footprints: list[Footprint]) -> StepTime:
    parallel, rounds = job.parallel, job.micro_batches
    tensor, context, data, pipeline = (
        _Axis(ranks, stride, hardware, job.world_size // job.cluster.nodes)
        for ranks, stride in (
            (parallel.tp, 1),
            (parallel.cp, parallel.tp),
            (job.dp * parallel.cp, parallel.tp),
            (parallel.pp, job.world_size // parallel.pp),
        )
    )
    per_round: list[tuple[float, ...]] = []
    per_update: list[tuple[float, float]] = []
    for stage, footprint in zip(stages, footprints, strict=True):
        compute = recompute = over_tensor = over_context = 0.0
        for stretch in stage.stretches:
            passes, again = stretch.passes, _recomputed(job, stretch)
            compute += stretch.count * _unit_seconds(job, hardware, stretch)
            recompute += stretch.count * _seconds(job, hardware, again)
            for work in (passes.forward, passes.backward, again):
                over_tensor += stretch.count * tensor.seconds(work.ring_bytes, work.ring_passes)
                over_context += stretch.count * context.seconds(
                    work.attention_bytes, 4 * bool(work.attention_bytes), False
                )
        busy = compute + recompute
        sharding = _exposed(data.seconds(footprint.ring_bytes_per_round, len(stage.stretches)), busy)
        sharding += footprint.host_bytes_per_round / (hardware.host_gbps * 1e9)
        sending = 2 * parallel.virtual_stages * pipeline.sending(stage.crossing)
        per_round.append((compute, recompute, over_tensor, over_context, sending, sharding))
        reducing = _exposed(data.seconds(footprint.ring_bytes_per_update, 2), busy * footprint.overlaps)
        per_update.append((reducing, _update_seconds(job, hardware, footprint)))
    slowest = max(per_round, key=sum)
    compute, recompute, over_tensor, over_context, sending, sharding = (rounds * part for part in slowest)
    # While the pipeline fills and drains, every other stage runs once alone.
    bubble = (sum(map(sum, per_round)) - sum(slowest)) / parallel.virtual_stages
    reducing, updating = max(per_update, key=sum)
    return StepTime(compute, recompute, over_tensor, over_context, sending + bubble, sharding + reducing, updating)


def _exposed(collective: float, beside: float) -> float:
    return collective - _OVERLAP * min(collective, beside)


def peak_flops(job: Job, hardware: Hardware) -> float:
    """A precision that the device lacks runs at its lowest rate."""
    return hardware.tflops.get(job.train.precision, min(hardware.tflops.values())) * 1e12


def _seconds(job: Job, hardware: Hardware, work: Work) -> float:
    """A product's operands count as moved too, which is what makes small ones slow."""
    flops = work.matmul_flops / hardware.matmul_share + work.attention_flops / hardware.attention_share
    on_device = flops / peak_flops(job, hardware) + work.moved_bytes / (hardware.memory_gbps * 1e9 * MEMORY_SHARE)
    return max(on_device, work.operators * hardware.launch_microseconds * 1e-6)


def _unit_seconds(job: Job, hardware: Hardware, stretch: Stretch) -> float:
    accumulating = Work(moved_bytes=stretch.weights.trained * (working_bytes(job) + 2 * gradient_bytes(job)))
    seconds = sum(
        _seconds(job, hardware, work) for work in (stretch.passes.forward, stretch.passes.backward, accumulating)
    )
    return seconds + 2 * stretch.is_swapped * stretch.weights.frozen_bytes / (hardware.host_gbps * 1e9)


def _recomputed(job: Job, stretch: Stretch) -> Work:
    if not stretch.is_recomputed:
        return Work()
    forward = stretch.passes.forward
    return forward + Work(attention_flops=-forward.attention_flops) if job.memory.recompute == "selective" else forward


def _update_seconds(job: Job, hardware: Hardware, footprint: Footprint) -> float:
    if job.memory.offload_optimizer:
        return footprint.updated * (1 / _HOST_UPDATES + (4 + working_bytes(job)) / (hardware.host_gbps * 1e9))
    return _seconds(job, hardware, Work(moved_bytes=footprint.updated * (_UPDATE_BYTES + 12 * bool(job.ema))))
