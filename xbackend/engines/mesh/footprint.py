"""Estimates one rank's memory and communication under the mesh engine's FSDP2, for `xb plan`.

The estimate covers weights, gradients, optimizer state and FSDP's buffers. The planner adds the activations. FSDP
gathers and reduces each transformer block separately, and the model's input and output layers (embedding and head)
together as one group. Under tensor or expert parallelism, the routed experts are sharded over replicas of their own.
"""

import math
from dataclasses import dataclass, replace

from xbackend.job.footprint import (
    ExpertBuffers,
    Footprint,
    RankWeights,
    count_expert_replicas,
    state_bytes,
    working_bytes,
)
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec

_FP32_BYTES = 4
#: The output layers' share of the input and output layers. The embedding and the head dominate them, and both are
#: vocabulary x width. This is an underestimate where the two are tied, or where a stage has only the output.
_OUTPUT_SHARE = 1 / 2


@dataclass(frozen=True, kw_only=True)
class _WeightGroup:
    """Weights that have the same replicas: a stage's dense weights, or this rank's routed experts."""

    trainable_numel: float
    frozen_bytes: float
    #: The number of parts into which ZeRO cuts the weights.
    shards: int
    uses_fsdp: bool


@dataclass(frozen=True, kw_only=True)
class _Buffers:
    """FSDP's temporary buffers. `Footprint` describes the rates per element of a block."""

    gathered_bytes_per_block_weight: float = 0
    backward_bytes_per_block_gradient: float = 0
    post_backward_bytes_per_block_gradient: float = 0
    #: The block that is prefetched while the input or output layers run.
    prefetched_block_bytes: float = 0
    #: The buffer through which the input and output layers are gathered again for the backward pass.
    regathered_bytes: float = 0
    #: The output layers' gradients, which wait unreduced while the blocks run backward.
    pending_output_bytes: float = 0
    #: The buffers of the last reduction before the optimizer step, which is that of the input and output layers.
    final_reduction_bytes: float = 0


@dataclass(frozen=True, kw_only=True)
class _RingTraffic:
    """The bytes that go around the data-parallel ring."""

    per_micro_batch: float = 0
    per_update: float = 0


def footprint(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> Footprint:
    """Estimate the bytes that a rank keeps and sends. `rank_weights` is its pipeline stage before FSDP shards it."""
    expert_replicas = count_expert_replicas(job)
    padding = _expert_padding(job, rank_weights)
    is_half_precision = working_bytes(job) < _FP32_BYTES

    # Weights in fp32 that no other rank has run without FSDP and its buffers.
    has_expert_groups = rank_weights.experts.total_numel > 0 and job.parallel.has_expert_groups
    dense = _WeightGroup(
        trainable_numel=rank_weights.dense_trainable_numel,
        frozen_bytes=rank_weights.dense_frozen_bytes,
        shards=job.dp if job.parallel.zero else 1,
        uses_fsdp=job.dp > 1 or is_half_precision or has_expert_groups,
    )
    experts = _WeightGroup(
        trainable_numel=rank_weights.experts.trainable_numel * padding,
        frozen_bytes=rank_weights.experts.frozen_bytes * padding,
        shards=expert_replicas if job.parallel.zero else 1,
        uses_fsdp=expert_replicas > 1 or is_half_precision,
    )

    groups = (dense, experts)
    updated_numel = sum(group.trainable_numel / group.shards for group in groups)
    buffers = _fsdp_buffers(job, rank_weights) if dense.uses_fsdp else _Buffers()
    dense_traffic = _fsdp_traffic(job, dense)
    expert_traffic = _fsdp_traffic(job, experts)
    return Footprint(
        weight_bytes=sum(_stored_weight_bytes(job, group) for group in groups),
        gradient_bytes=sum(_stored_gradient_bytes(job, group) for group in groups),
        allocates_gradients_in_backward=True,
        optimizer_state_bytes=updated_numel * state_bytes(job),
        ema_bytes=_FP32_BYTES * updated_numel if job.ema else 0,
        updated_numel=updated_numel,
        persistent_buffer_bytes=_lasting_gathered_bytes(job, rank_weights, dense=dense, experts=experts),
        block_peak_extra_bytes=buffers.pending_output_bytes,
        input_output_peak_extra_bytes=buffers.prefetched_block_bytes,
        input_output_gather_bytes=buffers.regathered_bytes,
        optimizer_peak_extra_bytes=buffers.final_reduction_bytes,
        extra_bytes_per_block_weight=buffers.gathered_bytes_per_block_weight,
        backward_bytes_per_block_gradient=buffers.backward_bytes_per_block_gradient,
        post_backward_bytes_per_block_gradient=buffers.post_backward_bytes_per_block_gradient,
        expert_buffers=_expert_buffers(job, experts, buffers, padding=padding),
        # torch's schedules have a buffer for each micro-batch, in each direction.
        pipeline_buffer_count=2 * job.micro_batches,
        ring_bytes_per_micro_batch=dense_traffic.per_micro_batch,
        ring_bytes_per_update=dense_traffic.per_update,
        expert_ring_bytes_per_micro_batch=expert_traffic.per_micro_batch,
        expert_ring_bytes_per_update=expert_traffic.per_update,
    )


def _expert_padding(job: Job, rank_weights: RankWeights) -> float:
    """Return the factor by which FSDP enlarges the experts, when it pads their number to a multiple of the replicas."""
    if not rank_weights.experts.largest_shape or job.parallel.zero == 0:
        return 1
    experts, rows, *_ = rank_weights.experts.largest_shape
    replicas = count_expert_replicas(job)
    if rows % replicas == 0:
        # The engine then shards each expert's rows, unless the replicas divide the experts too.
        return 1
    return math.ceil(experts / replicas) * replicas / experts


def _stored_weight_bytes(job: Job, group: _WeightGroup) -> float:
    """Return this rank's shards of the master weights and of the frozen weights."""
    return (group.trainable_numel * _master_bytes(job) + group.frozen_bytes) / group.shards


def _stored_gradient_bytes(job: Job, group: _WeightGroup) -> float:
    if group.uses_fsdp and _accumulates_unsharded(job):
        return group.trainable_numel * _FP32_BYTES
    return group.trainable_numel * _master_bytes(job) / group.shards


def _lasting_gathered_bytes(
    job: Job, rank_weights: RankWeights, *, dense: _WeightGroup, experts: _WeightGroup
) -> float:
    """Return the gathered copies of weights that stay for the entire update."""
    if job.parallel.zero < 3:
        return sum(_gathered_weight_bytes(job, group) for group in (dense, experts) if group.uses_fsdp)
    if dense.uses_fsdp:
        return rank_weights.input_output_numel * working_bytes(job)
    return 0


def _fsdp_buffers(job: Job, rank_weights: RankWeights) -> _Buffers:
    """Estimate the buffers in which FSDP gathers weights and reduces gradients."""
    bytes_per_weight = working_bytes(job)
    # While a gradient is reduced, it exists in the working precision and as an fp32 copy.
    bytes_per_reduced_gradient = bytes_per_weight + _FP32_BYTES
    buffers = _Buffers(
        post_backward_bytes_per_block_gradient=bytes_per_reduced_gradient,
        final_reduction_bytes=rank_weights.input_output_trainable_numel * bytes_per_reduced_gradient,
    )

    if job.parallel.zero == 3:
        # Whatever runs also has the next block gathered. Experts that are kept apart are gathered only in their block.
        next_block_numel = rank_weights.largest_block_numel
        if job.parallel.has_expert_groups:
            next_block_numel = rank_weights.largest_dense_block_numel
        buffers = replace(
            buffers,
            gathered_bytes_per_block_weight=2 * bytes_per_weight,
            prefetched_block_bytes=next_block_numel * bytes_per_weight,
            # A single replica has nothing to gather.
            regathered_bytes=rank_weights.input_output_numel * bytes_per_weight if job.dp > 1 else 0,
        )
    if _accumulates_unsharded(job):
        return buffers

    return replace(
        buffers,
        # The fp32 gradients of the previous block are still being reduced.
        backward_bytes_per_block_gradient=_FP32_BYTES,
        post_backward_bytes_per_block_gradient=bytes_per_reduced_gradient + _FP32_BYTES,
        # The output's gradients are computed first, but are reduced with the input's, which are computed last.
        pending_output_bytes=rank_weights.input_output_trainable_numel * bytes_per_weight * _OUTPUT_SHARE,
    )


def _expert_buffers(job: Job, experts: _WeightGroup, block_buffers: _Buffers, *, padding: float) -> ExpertBuffers:
    """Estimate FSDP's buffers for a block's experts, from those for its other weights."""
    if not experts.uses_fsdp:
        return ExpertBuffers()

    gathered = padding * block_buffers.gathered_bytes_per_block_weight
    being_reduced = padding * block_buffers.backward_bytes_per_block_gradient
    if not job.parallel.has_expert_groups:
        return ExpertBuffers(
            backward_per_weight=gathered,
            post_backward_per_weight=gathered,
            backward_per_gradient=being_reduced,
            post_backward_per_gradient=padding * block_buffers.post_backward_bytes_per_block_gradient,
        )

    # FSDP then alternates between the experts and the dense weights, so no two layers' experts have buffers at once.
    # It frees the gathered experts before it reduces their gradients: through an fp32 copy, into this rank's shard.
    reduction = working_bytes(job) + _FP32_BYTES + _FP32_BYTES / experts.shards
    return ExpertBuffers(
        backward_per_weight=gathered,
        backward_per_gradient=max(being_reduced - gathered, 0),
        post_backward_per_gradient=padding * reduction,
    )


def _fsdp_traffic(job: Job, group: _WeightGroup) -> _RingTraffic:
    """Count the data-parallel traffic. A reduce-scatter or all-gather circles the ring once, an all-reduce twice."""
    zero = job.parallel.zero
    fp32_gradient_bytes = _FP32_BYTES * group.trainable_numel
    per_micro_batch = 0.0
    per_update = 0.0

    if _reduces_every_micro_batch(job):
        per_micro_batch += fp32_gradient_bytes
    elif zero == 0:
        per_update += 2 * fp32_gradient_bytes
    else:
        per_update += fp32_gradient_bytes

    if zero == 3:
        # The weights are gathered for the forward pass, and again for the backward pass.
        per_micro_batch += 2 * _gathered_weight_bytes(job, group)
    elif zero > 0:
        per_update += _gathered_weight_bytes(job, group)

    return _RingTraffic(per_micro_batch=per_micro_batch, per_update=per_update)


def _reduces_every_micro_batch(job: Job) -> bool:
    """Return whether gradients are reduced after every micro-batch, as under ZeRO 2 and 3 without a pipeline."""
    return job.parallel.zero >= 2 and job.parallel.pp == 1


def _accumulates_unsharded(job: Job) -> bool:
    """Return whether a rank adds up the unsharded gradients of several micro-batches before it reduces them."""
    return job.micro_batches > 1 and not _reduces_every_micro_batch(job)


def _master_bytes(job: Job) -> int:
    """Return the bytes per element of the parameters that the optimizer updates."""
    return _FP32_BYTES if has_master_weights(job) else working_bytes(job)


def _gathered_weight_bytes(job: Job, group: _WeightGroup) -> float:
    """Return the bytes of the group's weights, unsharded and in the precision that the model computes in."""
    return group.trainable_numel * working_bytes(job) + group.frozen_bytes
