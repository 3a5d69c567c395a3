"""A stage's memory at its peak: the engine's state, and the activations of the micro-batches that are under way."""

from dataclasses import dataclass

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.footprint import Footprint, working_bytes
from xbackend.job.schema import Job
from xbackend.planner.stages import PlannedStage, Stretch

#: What a caching allocator holds beyond its tensors, with expandable segments.
_ALLOCATOR_SLACK = 0.04


@dataclass(frozen=True)
class StageMemory:
    """Bytes on each of its ranks, at the moment when their sum is highest."""

    weights: float
    gradients: float
    optimizer: float
    ema: float
    activations: float
    #: The engine's buckets and gathered weights, and what crosses stages.
    buffers: float
    #: No tensors: the driver, the collective library's buffers, and the allocator's slack.
    overhead: float
    #: What an evaluation has in place of the activations.
    validation: float

    @property
    def tensors(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.ema + self.activations + self.buffers

    @property
    def total(self) -> float:
        return self.tensors + self.overhead


def stage_memory(job: Job, hardware: Hardware, stage: PlannedStage, rank: int, footprint: Footprint) -> StageMemory:
    parallel, stretches = job.parallel, stage.stretches
    weights = footprint.weights + sum(s.count * s.weights.buffer_bytes for s in stretches)
    if job.memory.frozen_dtype or job.memory.swap_blocks:
        weights += stage.holding.block * working_bytes(job)  # One block at a time is there in full.
    own = stretches[0].passes.batch + max(s.passes.handed_on for s in stretches)
    whole = own + sum(s.count * _kept(job, s) for s in stretches)
    under_way = _under_way(job, rank)
    crossing = stage.crossing * (footprint.crossing_buffers + 2 * under_way if parallel.pp > 1 else 0)

    # Gradients that appear in the first backward pass meet activations only in a later one.
    is_first_only = footprint.gradients_grow and job.micro_batches <= under_way
    moments, before, untouched = [], own, stage.holding.trained
    for stretch in stretches:
        kept, trained = _kept(job, stretch), stretch.weights.trained
        for ahead in {0, stretch.count - 1}:
            share = (untouched - ahead * trained) / (stage.holding.trained or 1) if is_first_only else 1
            held, gradients = (under_way - 1) * whole + before + ahead * kept, footprint.gradients * share
            if stretch.is_block:
                buffers = crossing + footprint.in_blocks + footprint.per_weight * (trained + stretch.weights.frozen)
                moments.append((gradients, held + _peak(job, stretch), buffers + footprint.per_gradient * trained))
                moments.append((gradients, held, buffers + footprint.per_gradient_after * trained))
            else:
                # The trace has the gradient that is being made.
                gradients -= min(stretch.weights.largest * working_bytes(job), gradients) * is_first_only
                moments.append((gradients, held + _peak(job, stretch), crossing + footprint.in_ends))
        before, untouched = before + stretch.count * kept, untouched - stretch.count * trained
    moments.append((footprint.gradients, 0, footprint.in_update))
    gradients, activations, buffers = max(moments, key=sum)
    tensors = (weights, gradients, footprint.optimizer, footprint.ema, activations, buffers + footprint.buffers)
    groups = sum(size > 1 for size in (job.world_size, job.dp * parallel.cp, parallel.tp, parallel.cp, parallel.pp))
    overhead = (
        hardware.reserved_gib * GIB + groups * hardware.communicator_mib * 2**20 + _ALLOCATOR_SLACK * sum(tensors)
    )
    return StageMemory(*tensors, overhead, own + max(s.passes.forward_peak for s in stretches))


def _under_way(job: Job, rank: int) -> float:
    """Micro-batches that have made their forward pass and not yet their backward one, under a 1F1B schedule."""
    stages, virtual = job.parallel.pp, job.parallel.virtual_stages
    if virtual > 1:
        return min((2 * (stages - rank - 1) + (virtual - 1) * stages + 1) / virtual, job.micro_batches)
    return min(stages - rank, job.micro_batches)


def _kept(job: Job, stretch: Stretch) -> float:
    passes = stretch.passes
    if not stretch.is_recomputed:
        return passes.kept + _exchanged(job, stretch)
    return passes.inputs + passes.attention_results * (job.memory.recompute == "selective")


def _peak(job: Job, stretch: Stretch) -> float:
    passes = stretch.passes
    again = passes.forward_peak + passes.inputs * stretch.is_recomputed
    return max(again, passes.backward_peak) + _exchanged(job, stretch)


def _exchanged(job: Job, stretch: Stretch) -> float:
    """Under context parallelism, attention's result is kept twice: by heads, and by runs of the sequence."""
    return stretch.passes.attention_results * (job.parallel.cp > 1)
