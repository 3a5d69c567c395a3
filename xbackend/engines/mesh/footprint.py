"""Estimates one rank's memory and communication under the mesh engine's FSDP2, for `xb plan`.

The estimate covers weights, gradients, optimizer state and FSDP's buffers. The planner adds the activations. FSDP
gathers and reduces each transformer block separately, and the model's input and output layers (embedding and head)
together as one group.
"""

from dataclasses import dataclass

from xbackend.job.footprint import Footprint, RankWeights, state_bytes, working_bytes
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec

_FP32_BYTES = 4
#: The output layers' share of the input and output layers. The embedding and the head dominate them, and both are
#: vocabulary x width. This is an underestimate where the two are tied, or where a stage has only the output.
_OUTPUT_SHARE = 1 / 2


@dataclass(frozen=True, kw_only=True)
class _WeightMemory:
    """The memory of the weights, and of the copies that FSDP gathers to compute with."""

    stored_bytes: float
    #: Gathered copies that are never freed.
    gathered_bytes: float = 0
    #: Gathered copies that exist while a block runs, per element of that block.
    gathered_bytes_per_block_weight: float = 0
    #: The block that is prefetched while the input or output layers run.
    prefetched_block_bytes: float = 0


@dataclass(frozen=True, kw_only=True)
class _GradientMemory:
    """The memory of the gradients, and of the buffers in which FSDP reduces them."""

    stored_bytes: float
    #: Reduction buffers per trainable element of a block, during its backward pass and right after it.
    backward_bytes_per_block_gradient: float = 0
    post_backward_bytes_per_block_gradient: float = 0
    #: The output layers' gradients, which wait unreduced while the blocks run backward.
    pending_output_bytes: float = 0
    #: The buffers of the last reduction before the optimizer step, which is that of the input and output layers.
    final_reduction_bytes: float = 0


@dataclass(frozen=True, kw_only=True)
class _RingTraffic:
    """The bytes that go around the data-parallel ring."""

    per_micro_batch: int = 0
    per_update: int = 0


def footprint(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> Footprint:
    """Estimate the bytes that a rank keeps and sends. `rank_weights` is its pipeline stage before FSDP shards it."""
    updated_numel = rank_weights.trainable_numel / _count_shards(job)

    # A single fp32 replica runs without FSDP and its buffers.
    uses_fsdp = job.dp > 1 or working_bytes(job) < _FP32_BYTES
    if uses_fsdp:
        weights = _fsdp_weight_memory(job, rank_weights, updated_numel)
        gradients = _fsdp_gradient_memory(job, rank_weights, updated_numel)
        traffic = _fsdp_traffic(job, rank_weights)
    else:
        weights = _WeightMemory(stored_bytes=_gathered_weight_bytes(job, rank_weights))
        gradients = _GradientMemory(stored_bytes=_FP32_BYTES * rank_weights.trainable_numel)
        traffic = _RingTraffic()

    return Footprint(
        weight_bytes=weights.stored_bytes,
        gradient_bytes=gradients.stored_bytes,
        allocates_gradients_in_backward=True,
        optimizer_state_bytes=updated_numel * state_bytes(job),
        ema_bytes=_FP32_BYTES * updated_numel if job.ema else 0,
        updated_numel=updated_numel,
        persistent_buffer_bytes=weights.gathered_bytes,
        block_peak_extra_bytes=gradients.pending_output_bytes,
        input_output_peak_extra_bytes=weights.prefetched_block_bytes,
        optimizer_peak_extra_bytes=gradients.final_reduction_bytes,
        extra_bytes_per_block_weight=weights.gathered_bytes_per_block_weight,
        backward_bytes_per_block_gradient=gradients.backward_bytes_per_block_gradient,
        post_backward_bytes_per_block_gradient=gradients.post_backward_bytes_per_block_gradient,
        # torch's schedules have a buffer for each micro-batch, in each direction.
        pipeline_buffer_count=2 * job.micro_batches,
        ring_bytes_per_micro_batch=traffic.per_micro_batch,
        ring_bytes_per_update=traffic.per_update,
    )


def _fsdp_weight_memory(job: Job, rank_weights: RankWeights, updated_numel: float) -> _WeightMemory:
    """Estimate the sharded master weights and their gathered copies. `updated_numel` is the rank's trainable shard."""
    sharded_bytes = updated_numel * _master_bytes(job) + rank_weights.frozen_bytes / _count_shards(job)
    if job.parallel.zero < 3:
        return _WeightMemory(stored_bytes=sharded_bytes, gathered_bytes=_gathered_weight_bytes(job, rank_weights))

    # Under ZeRO 3, only the input and output layers stay gathered. Whatever runs also has the next block gathered.
    bytes_per_weight = working_bytes(job)
    return _WeightMemory(
        stored_bytes=sharded_bytes,
        gathered_bytes=rank_weights.input_output_numel * bytes_per_weight,
        gathered_bytes_per_block_weight=2 * bytes_per_weight,
        prefetched_block_bytes=rank_weights.largest_block_numel * bytes_per_weight,
    )


def _fsdp_gradient_memory(job: Job, rank_weights: RankWeights, updated_numel: float) -> _GradientMemory:
    """Estimate the gradients and their reduction buffers. `updated_numel` is the rank's trainable shard."""
    # While a gradient is reduced, it exists in the working precision and as an fp32 copy.
    bytes_per_reduced_gradient = working_bytes(job) + _FP32_BYTES
    final_reduction_bytes = rank_weights.input_output_trainable_numel * bytes_per_reduced_gradient

    accumulates_unsharded = job.micro_batches > 1 and not _reduces_every_micro_batch(job)
    if accumulates_unsharded:
        return _GradientMemory(
            stored_bytes=_FP32_BYTES * rank_weights.trainable_numel,
            post_backward_bytes_per_block_gradient=bytes_per_reduced_gradient,
            final_reduction_bytes=final_reduction_bytes,
        )

    return _GradientMemory(
        stored_bytes=updated_numel * _master_bytes(job),
        # The fp32 gradients of the previous block are still being reduced.
        backward_bytes_per_block_gradient=_FP32_BYTES,
        post_backward_bytes_per_block_gradient=bytes_per_reduced_gradient + _FP32_BYTES,
        # The output's gradients are computed first, but are reduced with the input's, which are computed last.
        pending_output_bytes=rank_weights.input_output_trainable_numel * working_bytes(job) * _OUTPUT_SHARE,
        final_reduction_bytes=final_reduction_bytes,
    )


def _fsdp_traffic(job: Job, rank_weights: RankWeights) -> _RingTraffic:
    """Count the data-parallel traffic. A reduce-scatter or all-gather circles the ring once, an all-reduce twice."""
    zero = job.parallel.zero
    fp32_gradient_bytes = _FP32_BYTES * rank_weights.trainable_numel
    per_micro_batch = 0
    per_update = 0

    if _reduces_every_micro_batch(job):
        per_micro_batch += fp32_gradient_bytes
    elif zero == 0:
        per_update += 2 * fp32_gradient_bytes
    else:
        per_update += fp32_gradient_bytes

    if zero == 3:
        # The weights are gathered for the forward pass, and again for the backward pass.
        per_micro_batch += 2 * _gathered_weight_bytes(job, rank_weights)
    elif zero > 0:
        per_update += _gathered_weight_bytes(job, rank_weights)

    return _RingTraffic(per_micro_batch=per_micro_batch, per_update=per_update)


def _reduces_every_micro_batch(job: Job) -> bool:
    """Return whether gradients are reduced after every micro-batch, as under ZeRO 2 and 3 without a pipeline."""
    return job.parallel.zero >= 2 and job.parallel.pp == 1


def _count_shards(job: Job) -> int:
    return job.dp if job.parallel.zero else 1


def _master_bytes(job: Job) -> int:
    """Return the bytes per element of the parameters that the optimizer updates."""
    return _FP32_BYTES if has_master_weights(job) else working_bytes(job)


def _gathered_weight_bytes(job: Job, rank_weights: RankWeights) -> int:
    """Return the bytes of all of the stage's weights, unsharded and in the precision that the model computes in."""
    return rank_weights.trainable_numel * working_bytes(job) + rank_weights.frozen_bytes
