"""Estimates a pipeline rank's peak memory: the engine's state, and the activations of the micro-batches in flight.

The engine's `Footprint` gives the bytes of weights, gradients, optimizer state and communication buffers. Activations
come from the traced profile of each unit, which is the model's input layers, a transformer block, or its output layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.footprint import Footprint, count_expert_replicas, working_bytes
from xbackend.job.schema import Job
from xbackend.planner.stages import PlannedStage, UnitGroup

_MIB = 2**20
#: A caching allocator with expandable segments holds this share more than its tensors take.
_ALLOCATOR_SLACK = 0.04


@dataclass(frozen=True, kw_only=True)
class StageMemory:
    """The bytes on each rank of a stage, at the moment when their sum is highest."""

    weights: float
    gradients: float
    optimizer: float
    ema: float
    activations: float
    #: The engine's buckets and gathered weights, and the tensors that cross between stages.
    buffers: float
    #: Memory outside tensors: the driver, the collective library's buffers, and the allocator's slack.
    overhead: float
    #: The activations of an evaluation. They never coexist with those of training, so `total` excludes them.
    validation: float

    @property
    def tensors(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.ema + self.activations + self.buffers

    @property
    def total(self) -> float:
        return self.tensors + self.overhead


class _TransientBytes(NamedTuple):
    """The parts of a rank's memory that change during an update, at one moment."""

    gradients: float
    activations: float
    buffers: float


def estimate_stage_memory(
    job: Job, hardware: Hardware, *, stage: PlannedStage, rank: int, footprint: Footprint
) -> StageMemory:
    """Estimate the peak memory of pipeline rank `rank`. `footprint` is what the engine keeps for `stage`'s weights."""
    weights = footprint.weight_bytes + sum(group.count * group.weights.buffer_bytes for group in stage.unit_groups)
    if job.memory.frozen_dtype or job.memory.swap_blocks:
        # One block at a time is on the device in the working precision.
        weights += stage.rank_weights.largest_block_numel * working_bytes(job)

    # A micro-batch holds its data and the tensors that the units pass on unchanged, whichever unit is running.
    pass_through_bytes = max(group.profile.pass_through_bytes for group in stage.unit_groups)
    base_activations = stage.unit_groups[0].profile.batch_bytes + pass_through_bytes

    in_flight = _micro_batches_in_flight(job, rank)
    candidates = _candidate_peaks(job, stage, footprint, in_flight=in_flight, base_activations=base_activations)
    peak = max(candidates, key=sum)

    buffers = peak.buffers + footprint.persistent_buffer_bytes
    tensor_bytes = (
        weights + peak.gradients + footprint.optimizer_state_bytes + footprint.ema_bytes + peak.activations + buffers
    )
    return StageMemory(
        weights=weights,
        gradients=peak.gradients,
        optimizer=footprint.optimizer_state_bytes,
        ema=footprint.ema_bytes,
        activations=peak.activations,
        buffers=buffers,
        overhead=_library_bytes(job, hardware) + _ALLOCATOR_SLACK * tensor_bytes,
        validation=base_activations + max(group.profile.forward_peak_bytes for group in stage.unit_groups),
    )


def _candidate_peaks(
    job: Job, stage: PlannedStage, footprint: Footprint, *, in_flight: float, base_activations: float
) -> Iterator[_TransientBytes]:
    """Yield the transient memory at each moment that may be the peak: a unit's backward pass, or the optimizer's step.

    During a unit's backward pass, the live activations are those of the other micro-batches, those that earlier units
    saved for this micro-batch, and the unit's own working memory. Memory changes linearly along a group of identical
    units, so only the first and the last unit of each group are evaluated.

    Args:
        job: The job, with its layout filled in.
        stage: The units of this pipeline rank.
        footprint: The engine's memory for the stage's weights.
        in_flight: The most micro-batches that have run forward, but not yet backward, on this rank.
        base_activations: The bytes that each such micro-batch needs besides what its units save.
    """
    saved_per_unit = [_saved_bytes(job, group) for group in stage.unit_groups]
    saved_per_group = [group.count * saved for group, saved in zip(stage.unit_groups, saved_per_unit, strict=True)]
    other_micro_batches = (in_flight - 1) * (base_activations + sum(saved_per_group))

    boundary_buffers = 0.0
    if job.parallel.pp > 1:
        boundary_buffers = stage.boundary_bytes * (footprint.pipeline_buffer_count + 2 * in_flight)

    # Some engines make gradients during the first backward pass. If no forward pass follows that one, a unit's
    # activations meet only the gradients of that unit and of the units after it.
    are_gradients_partial = footprint.allocates_gradients_in_backward and job.micro_batches <= in_flight

    saved_before_group = base_activations
    remaining_trainable = stage.rank_weights.trainable_numel
    for group, saved in zip(stage.unit_groups, saved_per_unit, strict=True):
        for position in {0, group.count - 1}:
            gradients = footprint.gradient_bytes
            if are_gradients_partial:
                allocated_numel = remaining_trainable - position * group.weights.trainable_numel
                gradients *= allocated_numel / (stage.rank_weights.trainable_numel or 1)
            if are_gradients_partial and not group.is_block:
                # The unit's traced peak already includes the gradient that is being computed.
                gradients -= min(group.weights.largest_trainable_numel * working_bytes(job), gradients)

            activations = other_micro_batches + saved_before_group + position * saved
            outside_unit = _TransientBytes(gradients=gradients, activations=activations, buffers=boundary_buffers)
            yield from _unit_peaks(job, group, footprint, outside_unit)

        saved_before_group += group.count * saved
        remaining_trainable -= group.count * group.weights.trainable_numel

    yield _TransientBytes(footprint.gradient_bytes, activations=0, buffers=footprint.optimizer_peak_extra_bytes)


def _unit_peaks(
    job: Job, group: UnitGroup, footprint: Footprint, outside_unit: _TransientBytes
) -> Iterator[_TransientBytes]:
    """Add one unit's own memory to `outside_unit`: during its backward pass, and right before or after it."""
    activations_in_backward = outside_unit.activations + _running_bytes(job, group)
    if not group.is_block:
        buffers = outside_unit.buffers + footprint.input_output_peak_extra_bytes
        yield outside_unit._replace(activations=activations_in_backward, buffers=buffers)

        activations_before_backward = outside_unit.activations + group.profile.saved_bytes
        buffers = outside_unit.buffers + footprint.input_output_gather_bytes
        yield outside_unit._replace(activations=activations_before_backward, buffers=buffers)
        return

    weights = group.weights
    total_numel = weights.total_numel
    trainable_numel = weights.trainable_numel
    buffers_in_backward = outside_unit.buffers + footprint.block_peak_extra_bytes
    buffers_after_backward = buffers_in_backward

    expert_rates = footprint.expert_buffers
    if expert_rates is not None:
        experts = weights.experts
        total_numel -= experts.total_numel
        trainable_numel -= experts.trainable_numel
        buffers_in_backward += expert_rates.backward_per_weight * experts.total_numel
        buffers_in_backward += expert_rates.backward_per_gradient * experts.trainable_numel
        buffers_after_backward += expert_rates.post_backward_per_weight * experts.total_numel
        buffers_after_backward += expert_rates.post_backward_per_gradient * experts.trainable_numel

    gathered_weights = footprint.extra_bytes_per_block_weight * total_numel
    buffers_in_backward += gathered_weights + footprint.backward_bytes_per_block_gradient * trainable_numel
    yield outside_unit._replace(activations=activations_in_backward, buffers=buffers_in_backward)

    buffers_after_backward += gathered_weights + footprint.post_backward_bytes_per_block_gradient * trainable_numel
    yield outside_unit._replace(buffers=buffers_after_backward)


def _micro_batches_in_flight(job: Job, rank: int) -> float:
    """Return the most micro-batches that are between their forward and backward pass on a rank, under 1F1B."""
    pp = job.parallel.pp
    virtual_stages = job.parallel.virtual_stages
    if virtual_stages == 1:
        return min(pp - rank, job.micro_batches)

    # In the interleaved schedule, one forward pass runs only one of the rank's virtual stages.
    warmup_passes = 2 * (pp - rank - 1) + (virtual_stages - 1) * pp
    return min((warmup_passes + 1) / virtual_stages, job.micro_batches)


def _saved_bytes(job: Job, group: UnitGroup) -> float:
    """Return what one unit of the group holds from its forward pass until its backward pass."""
    profile = group.profile
    if not group.is_recomputed:
        return profile.saved_bytes + _context_parallel_copy_bytes(job, group)
    if job.memory.recompute == "selective":
        return profile.input_bytes + profile.attention_result_bytes
    return profile.input_bytes


def _running_bytes(job: Job, group: UnitGroup) -> float:
    """Return the most that one unit of the group holds while it runs forward or backward."""
    forward_peak = group.profile.forward_peak_bytes
    if group.is_recomputed:
        forward_peak += group.profile.input_bytes
    return max(forward_peak, group.profile.backward_peak_bytes) + _context_parallel_copy_bytes(job, group)


def _context_parallel_copy_bytes(job: Job, group: UnitGroup) -> float:
    """Return the second copy of attention's result. Context parallelism keeps it split by heads and by sequence."""
    if job.parallel.cp > 1:
        return group.profile.attention_result_bytes
    return 0


def _library_bytes(job: Job, hardware: Hardware) -> float:
    """Return what the driver takes, and the collective library for each process group of several ranks."""
    parallel = job.parallel
    group_sizes = [job.world_size, job.dp * parallel.cp, parallel.tp, parallel.cp, parallel.pp]
    if parallel.ep > 1:
        group_sizes += [parallel.ep, count_expert_replicas(job)]
    communicators = sum(1 for size in group_sizes if size > 1)
    return hardware.reserved_gib * GIB + communicators * hardware.communicator_mib * _MIB
