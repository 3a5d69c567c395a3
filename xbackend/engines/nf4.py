"""Stores a frozen matrix in bitsandbytes' NF4, the 4-bit format of QLoRA.

bitsandbytes flattens a weight of shape (out_features, in_features) and cuts it into blocks of 64 elements. A block is
32 bytes of 4-bit codes and one fp32 scale. This module keeps a matrix's codes and then its scales in one tensor of
bytes, so that the matrix can be pinned and copied like any other stored weight.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.job.layout_problems import NF4_BLOCK_ELEMENTS
from xbackend.pieces import ShardSpec

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

_CODE_BYTES_PER_BLOCK = NF4_BLOCK_ELEMENTS // 2
_SCALE_BYTES_PER_BLOCK = torch.float32.itemsize


@dataclass(frozen=True)
class Nf4Matrix:
    """The form of one matrix in NF4. It converts between the matrix's values and its bytes, and holds neither."""

    shape: tuple[int, ...]
    #: Whether the shape is (in_features, out_features), as in GPT-2. transformers quantizes such a weight's transpose.
    is_transposed: bool = False

    @property
    def nbytes(self) -> int:
        return self._blocks * (_CODE_BYTES_PER_BLOCK + _SCALE_BYTES_PER_BLOCK)

    @property
    def _blocks(self) -> int:
        return math.ceil(math.prod(self.shape) / NF4_BLOCK_ELEMENTS)

    def quantize(self, values: Tensor) -> Tensor:
        """Return the bytes of `values`, on the host.

        The host does the rounding, so that a run has the same base on every platform.
        """
        from bitsandbytes.functional import quantize_4bit

        values = values.detach().cpu()
        if self.is_transposed:
            values = values.t()
        codes, state = quantize_4bit(values.contiguous(), blocksize=NF4_BLOCK_ELEMENTS, quant_type="nf4")

        # The last block may be partial, and is then padded.
        padding = torch.zeros(self._blocks * _CODE_BYTES_PER_BLOCK - codes.numel(), dtype=torch.uint8)
        return torch.cat([codes.view(-1), padding, state.absmax.view(torch.uint8)])

    def dequantize(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the values of the bytes `stored`, on their device."""
        from bitsandbytes.functional import dequantize_4bit

        code_bytes = self._blocks * _CODE_BYTES_PER_BLOCK
        codes = stored[:code_bytes].view(-1, 1)
        scales = stored[code_bytes:].view(torch.float32)
        blocks: Tensor = dequantize_4bit(codes, self._build_state(scales, dtype))

        elements = blocks.view(-1)[: math.prod(self.shape)]
        if self.is_transposed:
            return elements.view(self.shape[::-1]).t()
        return elements.view(self.shape)

    def _build_state(self, scales: Tensor, dtype: torch.dtype) -> "QuantState":
        """Describe the matrix to bitsandbytes as one block per row.

        On CPUs with AVX-512, bitsandbytes 0.50 takes the wrong scales for some widths that are not whole blocks.
        """
        from bitsandbytes.functional import QuantState

        shape = torch.Size([self._blocks, NF4_BLOCK_ELEMENTS])
        return QuantState(  # type: ignore[no-untyped-call]
            absmax=scales, shape=shape, dtype=dtype, blocksize=NF4_BLOCK_ELEMENTS, quant_type="nf4"
        )


def require_unsplit_blocks(spec: ShardSpec, local_shape: tuple[int, ...]) -> None:
    """Raise InputError unless a rank's shard of a matrix consists of whole blocks of the unsharded matrix.

    A block that two ranks shared would get two scales, so the base model would depend on the layout.
    """
    if spec.spans is None:
        return

    # A shard is (out_features, in_features). One index of the sharded dimension is a row, or one element of a row.
    # In a stack of experts, it is an expert.
    elements_per_index = math.prod(local_shape[spec.dim + 1 :])
    if any(span.length * elements_per_index % NF4_BLOCK_ELEMENTS for span in spec.spans):
        axis = "parallel.ep" if len(local_shape) == 3 else "parallel.tp"
        raise InputError(
            f'memory.frozen_dtype = "nf4" quantizes blocks of {NF4_BLOCK_ELEMENTS} elements, and {axis} would '
            f"split those of {spec.name}. Lower {axis}."
        )


def require_nf4_kernels(backend: Backend, dtype: torch.dtype) -> None:
    """Raise InputError unless bitsandbytes can dequantize on the backend's device, with the host's result."""
    values = torch.linspace(-1, 2, 2 * NF4_BLOCK_ELEMENTS).view(2, -1)
    matrix = Nf4Matrix(tuple(values.shape))
    refusal = f'memory.frozen_dtype = "nf4" needs bitsandbytes, which does not work on {backend.describe()}'
    advice = "Install a build of bitsandbytes for this device, or leave the key out."

    try:
        stored = matrix.quantize(values)
        expected = matrix.dequantize(stored, dtype)
        on_device = matrix.dequantize(stored.to(backend.device), dtype).cpu()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{refusal} ({cause}). {advice}") from None

    if not torch.allclose(on_device, expected, rtol=2 * torch.finfo(dtype).eps, atol=0):
        raise InputError(f"{refusal}: it computes other values there than on the host. {advice}")
