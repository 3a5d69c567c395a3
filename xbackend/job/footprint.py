"""The records in which an engine reports its memory use and communication volume to the planner (`xb plan`).

The planner passes `RankWeights` to an engine's `footprint` function, gets a `Footprint` back, and adds the activations
itself. A "block" is one transformer layer. The "ends" are the parts of the model before the first block and after the
last, such as the embedding and the output head.
"""

from dataclasses import dataclass

from xbackend.job.optimizer import KAHAN, has_master_weights
from xbackend.job.schema import Job

_FP32_BYTES = 4
_HALF_BYTES = 2
#: An 8-bit AdamW keeps a byte for each of its two moments, and a scale for each block of them.
_STATE_BYTES_OF_8_BIT = {"adamw8bit": 2.03, "adamw8bit_kahan": 2.03}


@dataclass(frozen=True)
class RankWeights:
    """The weights of one pipeline stage on one tensor-parallel rank, before any ZeRO sharding.

    All sizes are element counts, except for `frozen_bytes`.
    """

    #: The number of trainable parameters.
    trained: int
    #: The frozen weights, in bytes as they are stored on the device.
    frozen_bytes: int
    #: The size of the stage's largest block.
    block: int
    #: The size of the model's input and output layers on this stage, or 0 if it has neither.
    ends: int
    #: The trained part of `ends`.
    ends_trained: int
    #: The size of the stage's largest trainable tensor.
    largest: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """An engine's estimate of its memory and traffic on one rank. Sizes are in bytes unless a field says otherwise."""

    weights: float
    gradients: float
    #: The optimizer's state, with the master weights.
    optimizer: float
    #: The number of elements that this rank updates.
    updated: float
    ema: float = 0
    #: Whether gradients are allocated during the first backward pass of each update and freed after the update, instead
    #: of staying allocated.
    gradients_grow: bool = False

    #: Permanent buffers.
    buffers: float = 0
    #: Temporary buffers that exist while a block runs.
    in_blocks: float = 0
    #: Temporary buffers that exist while the model's input or output layers run.
    in_ends: float = 0
    #: Temporary buffers that exist during the optimizer step.
    in_update: float = 0
    #: Additional bytes per parameter of a block, while that block runs.
    per_weight: float = 0
    #: Additional bytes per trainable parameter of a block, while that block runs.
    per_gradient: float = 0
    #: Additional bytes per trainable parameter of a block, after the block's activations are freed.
    per_gradient_after: float = 0
    #: The number (not bytes) of activation tensors between pipeline stages that the engine keeps, in addition to those
    #: of the micro-batches in flight.
    crossing_buffers: float = 0

    #: The unsharded size of the tensors that the data-parallel ranks exchange in each round of micro-batches. A tensor
    #: counts once for each pass around the ring, so an all-reduce counts twice and an all-gather once.
    ring_bytes_per_round: float = 0
    #: The same measure, for the tensors that are exchanged once per update.
    ring_bytes_per_update: float = 0
    #: What is copied between the host and the device in each round of micro-batches.
    host_bytes_per_round: float = 0
    #: Whether the update's collectives overlap with the computation of a micro-batch.
    overlaps: bool = True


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

    An optimizer that is no AdamW is taken to keep as much as AdamW's two moments.
    """
    name = job.optimizer.name
    element_bytes = _FP32_BYTES if has_master_weights(job) else working_bytes(job)
    state = _STATE_BYTES_OF_8_BIT.get(name, 2 * element_bytes)
    if name in KAHAN and not has_master_weights(job):
        state += element_bytes  # The compensation of Kahan's summation.
    return state
