"""Estimates one rank's memory and communication under each of DeepSpeed's ZeRO stages, for `xb plan`.

The estimate covers weights, gradients, optimizer state and communication buffers. The planner adds the activations.
"""

from typing import NamedTuple

from xbackend.job.footprint import Footprint, RankWeights, gradient_bytes, state_bytes, working_bytes
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec

DEFAULT_BUCKET_ELEMENTS = 50_000_000
#: Without ZeRO, and in its bf16 optimizer, DeepSpeed flattens gradients into buckets of this size, whatever its config
#: says.
_FIXED_BUCKET_ELEMENTS = 500_000_000
_FP32_BYTES = 4


class _RingTraffic(NamedTuple):
    """The bytes that go around the data-parallel ring."""

    per_micro_batch: int
    per_update: int


class _GradientMemory(NamedTuple):
    """The device memory of the gradients."""

    stored_bytes: float
    #: Whether the memory is allocated during the backward pass, instead of persisting between updates.
    is_allocated_in_backward: bool
    #: The flat fp32 copy of the gradients that exists during their last reduction or the optimizer step.
    update_buffer_bytes: float
    #: One micro-batch's gradients, which are added to the stored ones only after its backward pass.
    incoming_bytes: float = 0


def footprint(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> Footprint:
    """Estimate the bytes that a rank keeps and sends. `rank_weights` is its pipeline stage before ZeRO shards it."""
    optimizer_shards = job.dp if job.parallel.zero > 0 else 1
    updated_elements = rank_weights.trainable_numel / optimizer_shards

    # Offloading frees no memory where the device is the host.
    is_optimizer_offloaded = job.memory.offload_optimizer and platform.is_accelerator
    updated_on_device = 0 if is_optimizer_offloaded else updated_elements

    gradients = _gradient_memory(job, rank_weights, updated_on_device)
    communication_buffers = _communication_buffer_bytes(job, rank_weights, platform)
    ring_traffic = _ring_traffic(job, rank_weights)
    return Footprint(
        weight_bytes=_resident_weight_bytes(job, rank_weights, platform),
        gradient_bytes=gradients.stored_bytes,
        allocates_gradients_in_backward=gradients.is_allocated_in_backward,
        optimizer_state_bytes=updated_on_device * (_master_bytes(job) + state_bytes(job)),
        ema_bytes=_FP32_BYTES * updated_on_device if job.ema else 0,
        updated_numel=updated_elements,
        block_peak_extra_bytes=communication_buffers + gradients.incoming_bytes,
        input_output_peak_extra_bytes=communication_buffers,
        optimizer_peak_extra_bytes=gradients.update_buffer_bytes,
        ring_bytes_per_micro_batch=ring_traffic.per_micro_batch,
        ring_bytes_per_update=ring_traffic.per_update,
        host_bytes_per_micro_batch=_host_bytes_per_micro_batch(job, rank_weights, updated_elements),
        overlaps_update_collectives=False,
    )


def _gradient_memory(job: Job, rank_weights: RankWeights, updated_on_device: float) -> _GradientMemory:
    """Estimate the gradients of a rank whose optimizer updates `updated_on_device` elements in device memory."""
    zero = job.parallel.zero
    trainable_numel = rank_weights.trainable_numel
    fixed_bucket_elements = min(trainable_numel, _FIXED_BUCKET_ELEMENTS)

    if zero == 1 and job.train.precision == "bf16" and not job.memory.offload_optimizer:
        # DeepSpeed's bf16 optimizer accumulates in a persistent fp32 buffer, and keeps the bf16 gradients too.
        stored_bytes = (gradient_bytes(job) + working_bytes(job)) * trainable_numel
        return _GradientMemory(
            stored_bytes=stored_bytes,
            is_allocated_in_backward=False,
            update_buffer_bytes=gradient_bytes(job) * fixed_bucket_elements,
        )

    are_gradients_sharded = zero >= 2
    stored_elements = updated_on_device if are_gradients_sharded else trainable_numel
    flattened_elements = fixed_bucket_elements if zero == 0 else updated_on_device
    incoming_elements = updated_on_device if zero == 2 and job.micro_batches > 1 else 0
    return _GradientMemory(
        stored_bytes=gradient_bytes(job) * stored_elements,
        is_allocated_in_backward=not are_gradients_sharded,
        update_buffer_bytes=_FP32_BYTES * flattened_elements,
        incoming_bytes=working_bytes(job) * incoming_elements,
    )


def _unsharded_weight_bytes(job: Job, rank_weights: RankWeights) -> int:
    return rank_weights.trainable_numel * working_bytes(job) + rank_weights.frozen_bytes


def _resident_weight_bytes(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> float:
    """Return the bytes of the weights that stay on the device."""
    unsharded_bytes = _unsharded_weight_bytes(job, rank_weights)
    if job.parallel.zero < 3:
        return unsharded_bytes
    if job.memory.offload_parameters and platform.is_accelerator:
        return 0
    return unsharded_bytes / job.dp


def _master_bytes(job: Job) -> int:
    """Return the bytes per element of the master weights. ZeRO keeps masters even in fp32."""
    is_half_precision = working_bytes(job) < _FP32_BYTES
    if job.parallel.zero > 0 or (is_half_precision and has_master_weights(job)):
        return _FP32_BYTES
    return 0


def _communication_buffer_bytes(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> int:
    """Return the bytes that ZeRO 2 and 3 hold for their collectives while a unit runs."""
    zero = job.parallel.zero
    if zero < 2:
        return 0

    # One bucket of gradients is filled while another is reduced.
    bucket_elements = job.parallel.bucket_elements or platform.bucket_elements or DEFAULT_BUCKET_ELEMENTS
    buffer_bytes = 2 * _FP32_BYTES * bucket_elements
    if zero == 3:
        # The running block and the next one are gathered, and one more bucket is prefetched.
        buffer_bytes += (2 * rank_weights.largest_block_numel + bucket_elements) * working_bytes(job)
    return buffer_bytes


def _ring_traffic(job: Job, rank_weights: RankWeights) -> _RingTraffic:
    """Count the data-parallel traffic. A reduce-scatter or an all-gather goes around once, and an all-reduce twice."""
    reduce_scatter_gradients = _FP32_BYTES * rank_weights.trainable_numel
    all_reduce_gradients = 2 * reduce_scatter_gradients
    gather_updated_weights = rank_weights.trainable_numel * working_bytes(job)

    zero = job.parallel.zero
    if zero == 0:
        return _RingTraffic(per_micro_batch=0, per_update=all_reduce_gradients)
    if zero == 1:
        return _RingTraffic(per_micro_batch=0, per_update=all_reduce_gradients + gather_updated_weights)
    if zero == 2:
        return _RingTraffic(per_micro_batch=all_reduce_gradients, per_update=gather_updated_weights)

    # ZeRO 3 gathers every weight for the forward pass, and again for the backward pass.
    gather_all_weights = 2 * _unsharded_weight_bytes(job, rank_weights)
    return _RingTraffic(per_micro_batch=reduce_scatter_gradients + gather_all_weights, per_update=0)


def _host_bytes_per_micro_batch(job: Job, rank_weights: RankWeights, updated_elements: float) -> float:
    """Count the bytes that offloading moves between the device and the host."""
    moved_bytes = 0.0
    if job.memory.offload_optimizer and job.parallel.zero > 1:
        moved_bytes += _FP32_BYTES * updated_elements
    if job.memory.offload_parameters:
        # The rank's shards of the weights are fetched for the forward pass, and again for the backward pass.
        moved_bytes += 2 * _unsharded_weight_bytes(job, rank_weights) / job.dp
    return moved_bytes
