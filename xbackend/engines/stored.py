"""Frozen weights that are quantized or kept on the host, and are loaded onto the device only while they are used.

This implements `memory.frozen_dtype` and `memory.swap_blocks`. Only transformer blocks have such weights.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xbackend.engines.nf4 import Nf4Matrix
from xbackend.engines.stage import UnitForward
from xbackend.family import Batch, Family, Streams
from xbackend.job.schema import Job

FLOAT8 = torch.float8_e4m3fn


def is_quantized(job: Job, family: Family, name: str, tensor: Tensor) -> bool:
    """Return whether a block's tensor `name` is stored in float8 or NF4.

    That requires `memory.frozen_dtype`, a frozen matrix or stack of experts, and a name that contains none of the
    substrings in `family.plan.precise`.
    """
    if not job.memory.frozen_dtype:
        return False
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    is_matrix = tensor.ndim == 2 or (tensor.ndim == 3 and ".experts." in name)
    is_exempt = any(word in name for word in family.plan.precise)
    return is_frozen and is_matrix and not is_exempt


def count_stored_bytes(job: Job, family: Family, name: str, tensor: Tensor) -> int:
    """Return the bytes in which a block's frozen tensor `name` is kept between its uses."""
    if not is_quantized(job, family, name, tensor):
        return tensor.nbytes
    if job.memory.frozen_dtype == "nf4":
        return Nf4Matrix(tuple(tensor.shape)).nbytes
    return tensor.numel() * FLOAT8.itemsize


@dataclass(frozen=True)
class _StoredWeight:
    """A frozen weight's permanent storage, and the device tensor into which it is loaded."""

    #: The tensor that the model computes with. It has memory only while its block is loaded.
    working: Tensor
    #: The values, which are quantized, or on the host, or both.
    stored: Tensor
    #: How to read `stored`, if it is NF4's bytes.
    nf4: Nf4Matrix | None

    def load(self) -> None:
        """Give the working tensor its memory and its values."""
        self.working.untyped_storage().resize_(self.working.nbytes)
        # Moving and converting are separate steps, so that the values cross the bus in the narrower format.
        values = self.stored.to(self.working.device, non_blocking=True)
        if self.nf4 is not None:
            values = self.nf4.dequantize(values, self.working.dtype)
        self.working.copy_(values)


class StoredWeights:
    """Loads the stored weights of one block at a time.

    As under FSDP, the working tensors stay in the model and only their memory comes and goes. The references that
    autograd has saved to them therefore hold no memory either.
    """

    def __init__(self) -> None:
        self._weights_by_block: dict[int, list[_StoredWeight]] = defaultdict(list)
        self._loaded_block: int | None = None

    def add(self, block_index: int, working: Tensor, stored: Tensor, nf4: Nf4Matrix | None) -> None:
        """Free the memory of `working`, and refill it from `stored` whenever the block runs."""
        working.untyped_storage().resize_(0)
        # Writing through `data` leaves the version counter alone, so autograd does not reject the saved tensor.
        self._weights_by_block[block_index].append(_StoredWeight(working.data, stored, nf4))

    def with_weights_loaded(self, block_index: int, forward: UnitForward) -> UnitForward:
        """Wrap a block's forward, so that its stored weights are loaded for both the forward and the backward pass."""
        if block_index not in self._weights_by_block:
            return forward

        def load_and_forward(streams: Streams, batch: Batch, seed: int) -> Streams:
            self._load(block_index)
            results = forward(streams, batch, seed)

            # A gradient hook on each output that this block computed reloads the weights just before its backward pass.
            for result in results.values():
                is_passed_through = any(result is incoming for incoming in streams.values())
                if result.requires_grad and not is_passed_through:
                    result.register_hook(lambda gradient: self._load(block_index))
            return results

        return load_and_forward

    def _load(self, block_index: int) -> None:
        """Free the working weights of the block that is loaded, and fill those of the given block."""
        if block_index == self._loaded_block:
            return

        if self._loaded_block is not None:
            for weight in self._weights_by_block[self._loaded_block]:
                weight.working.untyped_storage().resize_(0)

        for weight in self._weights_by_block[block_index]:
            weight.load()
        self._loaded_block = block_index
