"""What an engine keeps and sends for the weights of one rank. The planner adds the activations."""

from dataclasses import dataclass

from xbackend.job.optimizer import KAHAN, has_masters
from xbackend.job.schema import Job

#: Bytes of state per element, where they are not AdamW's two moments. A Kahan optimizer's last is its compensation.
_STATE_BYTES = {"adamw8bit": 2.03, "adamw8bit_kahan": 2.03}


@dataclass(frozen=True)
class Holding:
    """A stage's weights on one tensor-parallel rank, in elements, before data parallelism shards any."""

    trained: int
    #: As they are stored on the device.
    frozen_bytes: int
    #: Its largest block.
    block: int
    #: The model's input and output, if it has them.
    ends: int
    ends_trained: int
    #: Its largest trained tensor.
    largest: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """In bytes."""

    weights: float
    gradients: float
    #: With the master weights.
    optimizer: float
    #: The elements that this rank updates.
    updated: float
    ema: float = 0
    #: The gradients are made in an update's first backward pass, and do not last beyond its end.
    gradients_grow: bool = False
    #: Buffers that are always there, and those that come on top in a block, in the input or output, and in the update.
    buffers: float = 0
    in_blocks: float = 0
    in_ends: float = 0
    in_update: float = 0
    #: Also in a block, per weight and per trained weight of it. Then per trained one, once its activations are gone.
    per_weight: float = 0
    per_gradient: float = 0
    per_gradient_after: float = 0
    #: Streams between stages that are kept beside those of the micro-batches under way.
    crossing_buffers: float = 0
    #: Whole tensors, once for each time that they go round the data-parallel ring.
    ring_bytes_per_round: float = 0
    ring_bytes_per_update: float = 0
    host_bytes_per_round: float = 0
    #: The update's collectives run beside a micro-batch.
    overlaps: bool = True


def working_bytes(job: Job) -> int:
    return 4 if job.train.precision == "fp32" else 2


def gradient_bytes(job: Job) -> int:
    """As they are added up."""
    return 4 if has_masters(job) and job.train.fp32_gradients else working_bytes(job)


def state_bytes(job: Job) -> float:
    """Per element, without its master. An optimizer that is no AdamW is taken to keep as much."""
    own = 4 if has_masters(job) else working_bytes(job)
    is_kahan = not has_masters(job) and job.optimizer.name in KAHAN
    return _STATE_BYTES.get(job.optimizer.name, 2 * own) + own * is_kahan
