"""What an engine keeps and sends for the weights of one rank. The planner adds the activations."""

from dataclasses import dataclass

from xbackend.job.optimizer import KAHAN, has_masters
from xbackend.job.schema import Job

_FP32_BYTES = 4
_HALF_BYTES = 2
#: An 8-bit AdamW keeps a byte for each of its two moments, and a scale for each block of them.
_STATE_BYTES_OF_8_BIT = {"adamw8bit": 2.03, "adamw8bit_kahan": 2.03}


@dataclass(frozen=True)
class RankWeights:
    """A stage's weights on one tensor-parallel rank, before data parallelism shards any. Sizes are in elements."""

    trained: int
    #: The frozen weights, in bytes as they are stored on the device.
    frozen_bytes: int
    #: The stage's largest block.
    block: int
    #: The model's input and output units, if the stage has them.
    ends: int
    #: The trained part of `ends`.
    ends_trained: int
    #: The stage's largest trained tensor.
    largest: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """An engine's estimate of its memory and traffic on one rank. Sizes are in bytes, except for `updated`."""

    weights: float
    gradients: float
    #: The optimizer's state, with the master weights.
    optimizer: float
    #: The number of elements that this rank updates.
    updated: float
    ema: float = 0
    #: Whether the gradients are made in an update's first backward pass, and do not last beyond the update.
    gradients_grow: bool = False

    #: Buffers that are always there.
    buffers: float = 0
    #: Buffers that come on top while a block runs.
    in_blocks: float = 0
    #: Buffers that come on top while the model's input or output unit runs.
    in_ends: float = 0
    #: Buffers that come on top during the optimizer's update.
    in_update: float = 0
    #: More bytes while a block runs, for each of its weights.
    per_weight: float = 0
    #: More bytes while a block runs, for each of its trained weights.
    per_gradient: float = 0
    #: More bytes for each of a block's trained weights, once the block's activations are gone.
    per_gradient_after: float = 0
    #: Streams between stages that are kept beside those of the micro-batches under way.
    crossing_buffers: float = 0

    #: The unsharded size of the tensors that go round the data-parallel ring in each round of micro-batches,
    #: counted once for each time that they go round.
    ring_bytes_per_round: float = 0
    #: The same for the tensors that go round once per update.
    ring_bytes_per_update: float = 0
    #: What is copied between the host and the device in each round of micro-batches.
    host_bytes_per_round: float = 0
    #: Whether the update's collectives run beside a micro-batch.
    overlaps: bool = True


def working_bytes(job: Job) -> int:
    """Return the bytes of an element in the precision that the forward pass runs in."""
    if job.train.precision == "fp32":
        return _FP32_BYTES
    return _HALF_BYTES


def gradient_bytes(job: Job) -> int:
    """Return the bytes of an element in the precision that gradients are added up in."""
    if has_masters(job) and job.train.fp32_gradients:
        return _FP32_BYTES
    return working_bytes(job)


def state_bytes(job: Job) -> float:
    """Return the bytes of optimizer state for each trained element, without its master weight.

    An optimizer that is no AdamW is taken to keep as much as AdamW's two moments.
    """
    name = job.optimizer.name
    element_bytes = _FP32_BYTES if has_masters(job) else working_bytes(job)
    state = _STATE_BYTES_OF_8_BIT.get(name, 2 * element_bytes)
    if name in KAHAN and not has_masters(job):
        state += element_bytes  # The compensation of Kahan's summation.
    return state
