"""Estimates one rank's memory and communication under megatron-core, for `xb plan`. Activations are not included."""

from xbackend.job.footprint import Footprint, RankWeights, count_expert_replicas, gradient_bytes, working_bytes
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec

_FP32_BYTES = 4


def footprint(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> Footprint:
    """Estimate the bytes that a rank keeps and sends.

    `rank_weights` describes the rank's pipeline stages, after tensor and expert parallelism have sharded them.
    """
    parallel = job.parallel
    bytes_per_weight = working_bytes(job)
    bytes_per_gradient = gradient_bytes(job)

    updated_elements: float = rank_weights.trainable_numel
    if parallel.zero:
        updated_elements = rank_weights.dense_trainable_numel / (job.dp * parallel.cp)
        updated_elements += rank_weights.experts.trainable_numel / count_expert_replicas(job)
    fp32_copy_bytes = _FP32_BYTES * updated_elements

    # Adam has two moments, and a half-precision weight also has an fp32 master.
    state_bytes_per_weight = 2 * _FP32_BYTES
    if bytes_per_weight < _FP32_BYTES:
        state_bytes_per_weight += _FP32_BYTES

    # ZeRO 1 reduce-scatters the gradients and all-gathers the weights. An all-reduce sends the gradients around twice.
    sent_bytes_per_weight = bytes_per_gradient + bytes_per_weight if parallel.zero else 2 * bytes_per_gradient

    return Footprint(
        weight_bytes=rank_weights.trainable_numel * bytes_per_weight + rank_weights.frozen_bytes,
        gradient_bytes=rank_weights.trainable_numel * bytes_per_gradient,
        # Half-precision gradients are converted to fp32 for the update.
        optimizer_peak_extra_bytes=fp32_copy_bytes if bytes_per_gradient < _FP32_BYTES else 0,
        optimizer_state_bytes=updated_elements * state_bytes_per_weight,
        ema_bytes=fp32_copy_bytes if job.ema else 0,
        updated_numel=updated_elements,
        ring_bytes_per_update=rank_weights.dense_trainable_numel * sent_bytes_per_weight,
        expert_ring_bytes_per_update=rank_weights.experts.trainable_numel * sent_bytes_per_weight,
        overlaps_update_collectives=parallel.overlap_grad_reduce is not False,
    )
