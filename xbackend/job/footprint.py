"""The records in which an engine reports its memory use and communication volume to the planner (`xb plan`).

The planner passes `RankWeights` to an engine's `footprint` function, gets a `Footprint` back, and adds the activations
itself. It accounts separately for the transformer blocks, and for the input and output layers around them, such as the
embedding and the output head.
"""

from dataclasses import dataclass

from xbackend.job.optimizer import KAHAN_OPTIMIZERS, has_master_weights
from xbackend.job.schema import Job

_FP32_BYTES = 4
_HALF_BYTES = 2
#: An 8-bit AdamW keeps a byte for each of its two moments, and a scale for each block of them.
_STATE_BYTES_OF_8_BIT = {"adamw8bit": 2.03, "adamw8bit_kahan": 2.03}


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """The weights of the routed experts that one expert-parallel rank has, in a block or in a stage."""

    trainable_numel: int = 0
    frozen_numel: int = 0
    frozen_bytes: int = 0
    #: The shape of the largest tensor, which has the experts first.
    largest_shape: tuple[int, ...] = ()

    @property
    def total_numel(self) -> int:
        return self.trainable_numel + self.frozen_numel


@dataclass(frozen=True)
class RankWeights:
    """The weights of one pipeline stage on one tensor- and expert-parallel rank, before any ZeRO sharding."""

    #: The number of trainable parameters.
    trainable_numel: int
    #: The frozen weights, in bytes as they are stored on the device.
    frozen_bytes: int
    #: The size of the stage's largest block.
    largest_block_numel: int
    #: The size of the model's input and output layers on this stage, or 0 if it has neither.
    input_output_numel: int
    #: The trainable part of `input_output_numel`.
    input_output_trainable_numel: int
    #: The size of the stage's largest trainable tensor.
    largest_trainable_tensor_numel: int
    #: This rank's routed experts, which are also counted above. `count_expert_replicas` ranks have the same ones.
    experts: ExpertWeights = ExpertWeights()
    #: The size of the stage's largest block, if routed experts are left out.
    largest_dense_block_numel: int = 0

    @property
    def dense_trainable_numel(self) -> int:
        return self.trainable_numel - self.experts.trainable_numel

    @property
    def dense_frozen_bytes(self) -> int:
        return self.frozen_bytes - self.experts.frozen_bytes


@dataclass(frozen=True, kw_only=True)
class ExpertBuffers:
    """Additional bytes per parameter of a block's routed experts, during the block's backward pass and right after."""

    backward_per_weight: float = 0
    post_backward_per_weight: float = 0
    #: These two apply only to the trainable parameters.
    backward_per_gradient: float = 0
    post_backward_per_gradient: float = 0


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """An engine's estimate of its memory and traffic on one rank.

    Leaving aside the activations, the planner (`planner/memory.py`) takes the peak memory to be:

        weight_bytes + gradient_bytes + optimizer_state_bytes + ema_bytes + persistent_buffer_bytes + max(
            block_peak_extra_bytes
                + extra_bytes_per_block_weight * (the block's elements)
                + (backward or post_backward)_bytes_per_block_gradient * (the block's trainable elements),
            input_output_peak_extra_bytes,
            input_output_gather_bytes,
            optimizer_peak_extra_bytes,
        )

    Each candidate's activations and pipeline buffers are added to it before the maximum is taken.
    """

    weight_bytes: float
    gradient_bytes: float
    #: The optimizer's state, with the master weights.
    optimizer_state_bytes: float
    #: The number of elements that this rank updates.
    updated_numel: float
    ema_bytes: float = 0
    #: Whether gradients are allocated during the first backward pass of each update and freed after the update, instead
    #: of staying allocated.
    allocates_gradients_in_backward: bool = False

    #: Permanent buffers.
    persistent_buffer_bytes: float = 0
    #: Temporary buffers that exist while a block runs.
    block_peak_extra_bytes: float = 0
    #: Temporary buffers that exist while the model's input or output layers run.
    input_output_peak_extra_bytes: float = 0
    #: Temporary buffers that exist just before the backward pass of those layers, and not while they run.
    input_output_gather_bytes: float = 0
    #: Temporary buffers that exist during the optimizer step.
    optimizer_peak_extra_bytes: float = 0
    #: Additional bytes per parameter of a block, while that block runs.
    extra_bytes_per_block_weight: float = 0
    #: Additional bytes per trainable parameter of a block, while that block runs.
    backward_bytes_per_block_gradient: float = 0
    #: Additional bytes per trainable parameter of a block, after the block's activations are freed.
    post_backward_bytes_per_block_gradient: float = 0
    #: The rates for a block's routed experts. With None, they count in the three rates above like its other parameters.
    expert_buffers: ExpertBuffers | None = None
    #: The number (not bytes) of activation tensors between pipeline stages that the engine keeps, in addition to those
    #: of the micro-batches in flight.
    pipeline_buffer_count: float = 0

    #: The unsharded size of the tensors that the data-parallel ranks exchange for each micro-batch. A tensor
    #: counts once for each pass around the ring, so an all-reduce counts twice and an all-gather once.
    ring_bytes_per_micro_batch: float = 0
    #: The same measure, for the tensors that are exchanged once per update.
    ring_bytes_per_update: float = 0
    #: The same two measures for the replicas of this rank's experts. The two above leave these bytes out.
    expert_ring_bytes_per_micro_batch: float = 0
    expert_ring_bytes_per_update: float = 0
    #: What is copied between the host and the device for each micro-batch.
    host_bytes_per_micro_batch: float = 0
    #: Whether the update's collectives overlap with the computation of a micro-batch.
    overlaps_update_collectives: bool = True


def count_expert_replicas(job: Job) -> int:
    """Return how many ranks hold the same experts. TP and CP split the experts' tokens, and not their weights."""
    return job.world_size // (job.parallel.pp * job.parallel.ep)


def working_bytes(job: Job) -> int:
    """Return the bytes of an element in the precision that the forward pass runs in."""
    if job.train.precision == "fp32":
        return _FP32_BYTES
    return _HALF_BYTES


def gradient_bytes(job: Job) -> int:
    """Return the bytes of an element in the precision that gradients are added up in."""
    if has_master_weights(job) and job.train.fp32_gradients:
        return _FP32_BYTES
    return working_bytes(job)


def state_bytes(job: Job) -> float:
    """Return the bytes of optimizer state for each trained element, without its master weight.

    Other optimizers are assumed to keep as much state as AdamW's two moments.
    """
    name = job.optimizer.name
    element_bytes = _FP32_BYTES if has_master_weights(job) else working_bytes(job)
    state = _STATE_BYTES_OF_8_BIT.get(name, 2 * element_bytes)
    if name in KAHAN_OPTIMIZERS and not has_master_weights(job):
        state += element_bytes  # The compensation buffer of Kahan summation.
    return state
