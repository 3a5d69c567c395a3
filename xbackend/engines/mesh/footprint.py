"""Estimates one rank's memory and communication under the mesh engine's FSDP2, for `xb plan`.

The input, `RankWeights`, describes the rank's pipeline stage before FSDP shards it: its `trained` elements, its
`frozen_bytes`, the elements of its largest `block`, and those of its `ends`, which are the model's input and output.

The result, `Footprint`, is in bytes and leaves out the activations. Its less obvious fields are:

- `updated`: the number of elements that this rank's optimizer updates.
- `buffers`: memory that is always allocated.
- `in_blocks`, `in_ends`, `in_update`: extra memory while a block, an end, or the optimizer runs.
- `per_weight`, `per_gradient`: extra bytes for each element, or each trained element, of the running block.
  `per_gradient_after` applies once the block's activations are freed.
- `ring_bytes_per_round`, `ring_bytes_per_update`: data-parallel traffic per micro-batch and per update.
"""

from dataclasses import replace

from xbackend.job.footprint import Footprint, RankWeights, state_bytes, working_bytes
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec

_FP32_BYTES = 4


def footprint(job: Job, rank_weights: RankWeights, platform: BackendSpec) -> Footprint:
    """Estimate the bytes that a rank keeps and sends. A single fp32 replica runs without FSDP and its buffers."""
    updated_elements = rank_weights.trained / _count_shards(job)
    estimate = Footprint(
        weights=_gathered_weight_bytes(job, rank_weights),
        gradients=_FP32_BYTES * rank_weights.trained,
        gradients_grow=True,
        optimizer=updated_elements * state_bytes(job),
        ema=_FP32_BYTES * updated_elements if job.ema else 0,
        updated=updated_elements,
        # torch's schedules have a buffer for each micro-batch, in each direction.
        crossing_buffers=2 * job.micro_batches,
    )

    uses_fsdp = job.dp > 1 or working_bytes(job) < _FP32_BYTES
    if uses_fsdp:
        estimate = _with_fsdp_weights(estimate, job, rank_weights)
        estimate = _with_fsdp_gradients(estimate, job, rank_weights)
        estimate = _with_fsdp_traffic(estimate, job, rank_weights)
    return estimate


def _with_fsdp_weights(estimate: Footprint, job: Job, rank_weights: RankWeights) -> Footprint:
    """Add the sharded master weights, and the copies that FSDP gathers to compute with."""
    weight_size = working_bytes(job)
    sharded_bytes = estimate.updated * _master_bytes(job) + rank_weights.frozen_bytes / _count_shards(job)
    if job.parallel.zero < 3:
        return replace(estimate, weights=sharded_bytes, buffers=_gathered_weight_bytes(job, rank_weights))

    # Under ZeRO 3, only the input and the output stay gathered. The running unit also has the next block gathered.
    return replace(
        estimate,
        weights=sharded_bytes,
        buffers=rank_weights.ends * weight_size,
        per_weight=2 * weight_size,
        in_ends=rank_weights.block * weight_size,
    )


def _with_fsdp_gradients(estimate: Footprint, job: Job, rank_weights: RankWeights) -> Footprint:
    """Add the gradients, and the buffers in which FSDP reduces them."""
    # While a gradient is reduced, it exists in the working precision and as an fp32 copy.
    reducing_size = working_bytes(job) + _FP32_BYTES
    estimate = replace(estimate, in_update=rank_weights.ends_trained * reducing_size)

    accumulates_unsharded = job.micro_batches > 1 and not _reduces_every_micro_batch(job)
    if accumulates_unsharded:
        return replace(estimate, gradients=_FP32_BYTES * rank_weights.trained, per_gradient_after=reducing_size)

    return replace(
        estimate,
        gradients=estimate.updated * _master_bytes(job),
        # The gradients of the previous block are still being reduced.
        per_gradient=_FP32_BYTES,
        per_gradient_after=reducing_size + _FP32_BYTES,
        # The output's gradients wait for the input's, with which they are reduced.
        in_blocks=rank_weights.ends_trained * working_bytes(job) / 2,
    )


def _with_fsdp_traffic(estimate: Footprint, job: Job, rank_weights: RankWeights) -> Footprint:
    """Add the data-parallel traffic. A reduce-scatter or an all-gather goes round once, and an all-reduce twice."""
    zero = job.parallel.zero
    fp32_gradient_bytes = _FP32_BYTES * rank_weights.trained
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

    return replace(estimate, ring_bytes_per_round=per_micro_batch, ring_bytes_per_update=per_update)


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
    return rank_weights.trained * working_bytes(job) + rank_weights.frozen_bytes
