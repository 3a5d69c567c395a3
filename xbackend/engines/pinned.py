"""Packing host tensors into a few large blocks of pinned memory.

torch rounds every pinned allocation up to a power of two. Allocated one by one, a model's weights would take about
half as much memory again.

The memory is used for frozen weights that are swapped to the host, and for the copy that a background save writes.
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
    """The location of one tensor: the index of its block, and its offset there in bytes."""

    block: int
    offset: int


@dataclass(frozen=True)
class _Packing:
    """The blocks to allocate, and the location of each tensor in them."""

    #: The size of each block, which is a power of two.
    block_bytes: list[int]
    #: The location of each tensor, in the order in which the tensors were given.
    slots: list[_Slot]


def allocate_pinned_tensors(backend: Backend, templates: Sequence[Tensor]) -> list[Tensor]:
    """Return zeros with the shape and dtype of each template, in host memory that the device reads asynchronously."""
    packing = _pack([template.nbytes for template in templates])
    blocks = [backend.host_tensor((size,), torch.uint8) for size in packing.block_bytes]

    tensors = []
    for template, slot in zip(templates, packing.slots, strict=True):
        own_bytes = blocks[slot.block][slot.offset : slot.offset + template.nbytes]
        tensors.append(own_bytes.view(template.dtype).view(template.shape))
    return tensors


def count_pinned_bytes(templates: Sequence[Tensor]) -> int:
    """Return the bytes of memory that `allocate_pinned_tensors` would allocate for these templates."""
    packing = _pack([template.nbytes for template in templates])
    return sum(packing.block_bytes)


def _pack(sizes: Sequence[int]) -> _Packing:
    """Place tensors of the given sizes in bytes: the largest first, and each in the first block that has room.

    For example, sizes of 640, 320 and 128 bytes give a block of 1024 bytes for the first two, and one of 128.
    """
    aligned_sizes = [math.ceil(size / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes]
    largest_first = sorted(range(len(sizes)), key=lambda index: aligned_sizes[index], reverse=True)

    unplaced_bytes = sum(aligned_sizes)
    block_bytes: list[int] = []
    used_bytes: list[int] = []
    slots: dict[int, _Slot] = {}
    for index in largest_first:
        size = aligned_sizes[index]
        block = _first_block_with_room(size, block_bytes, used_bytes)
        if block is None:
            # A new block is as large as the remaining tensors can fill, and at least large enough for this one.
            block = len(block_bytes)
            block_bytes.append(max(_round_up_to_power_of_two(size), _round_down_to_power_of_two(unplaced_bytes)))
            used_bytes.append(0)

        slots[index] = _Slot(block, offset=used_bytes[block])
        used_bytes[block] += size
        unplaced_bytes -= size

    return _Packing(block_bytes, [slots[index] for index in range(len(sizes))])


def _first_block_with_room(size: int, block_bytes: Sequence[int], used_bytes: Sequence[int]) -> int | None:
    for block, capacity in enumerate(block_bytes):
        if used_bytes[block] + size <= capacity:
            return block
    return None


def _round_down_to_power_of_two(number: int) -> int:
    return _round_up_to_power_of_two(number + 1) // 2


def _round_up_to_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
