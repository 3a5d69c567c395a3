"""Packing host tensors into a few large blocks of pinned memory.

torch rounds every pinned allocation up to a power of two, which one by one costs a model's weights half as much again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xbackend.backend import Backend

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class _Slot:
    block: int
    offset: int


@dataclass(frozen=True)
class _Packing:
    #: Each is a power of two.
    block_bytes: list[int]
    #: One for each tensor, in order.
    slots: list[_Slot]


def host_tensors(backend: Backend, likes: Sequence[Tensor]) -> list[Tensor]:
    """Zeros of the shapes and types of `likes`, in host memory that the device can read without waiting."""
    packing = _pack([like.nbytes for like in likes])
    blocks = [backend.host_tensor((size,), torch.uint8) for size in packing.block_bytes]
    tensors = []
    for like, slot in zip(likes, packing.slots, strict=True):
        own_bytes = blocks[slot.block][slot.offset : slot.offset + like.nbytes]
        tensors.append(own_bytes.view(like.dtype).view(like.shape))
    return tensors


def host_bytes(likes: Sequence[Tensor]) -> int:
    """The memory that `host_tensors` takes for them."""
    return sum(_pack([like.nbytes for like in likes]).block_bytes)


def _pack(sizes: Sequence[int]) -> _Packing:
    """Largest first, each into the first block with room. A new block is as large as what is left can fill."""
    aligned = [math.ceil(size / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes]
    unplaced_bytes = sum(aligned)
    block_bytes: list[int] = []
    used_bytes: list[int] = []
    slots: dict[int, _Slot] = {}
    for index in sorted(range(len(sizes)), key=aligned.__getitem__, reverse=True):
        size = aligned[index]
        roomy = (block for block, used in enumerate(used_bytes) if used + size <= block_bytes[block])
        block = next(roomy, len(block_bytes))
        if block == len(block_bytes):
            block_bytes.append(max(_power_of_two_from(size), _power_of_two_within(unplaced_bytes)))
            used_bytes.append(0)
        slots[index] = _Slot(block, used_bytes[block])
        used_bytes[block] += size
        unplaced_bytes -= size
    return _Packing(block_bytes, [slots[index] for index in range(len(sizes))])


def _power_of_two_within(number: int) -> int:
    """The highest that is at most `number`."""
    return _power_of_two_from(number + 1) // 2


def _power_of_two_from(number: int) -> int:
    """The lowest that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
