"""Reads slices of tensors that are derived from those in files: dequantized, joined or otherwise converted."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from xbackend.errors import InputError
from xbackend.job.derivations import BlockFp8, Computed, Joined, Mxfp4, Nf4
from xbackend.job.stored import StoredTensor

#: One slice for each dimension, with its start and its stop.
Region = tuple[slice, ...]
#: Reads a region of a tensor. The empty region is all of it.
ReadFunction = Callable[[StoredTensor, Region], Tensor]


class DerivedTensor:
    """A derived tensor, of which indexing reads no more parts than its derivation needs."""

    def __init__(self, tensor: StoredTensor, read: ReadFunction) -> None:
        self._tensor = tensor
        self._read = read
        #: The values of a derivation that can be computed only in full, once they have been.
        self._values: Tensor | None = None

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        region = _complete_region(index, self._tensor.shape)
        derivation = self._tensor.derivation
        if isinstance(derivation, Joined):
            return self._read_joined(derivation, region)
        if isinstance(derivation, BlockFp8):
            return self._read_fp8(derivation, region)
        if isinstance(derivation, Mxfp4):
            return self._read_mxfp4(derivation, region)

        if self._values is None:
            self._values = self._compute_in_full()
        return self._values[region]

    def _read_joined(self, joined: Joined, region: Region) -> Tensor:
        """Return a region of tensors that stand side by side, from those that overlap it."""
        result = None
        for part, corner in zip(joined.parts, joined.corners, strict=True):
            added_dims = len(corner) - len(part.shape)
            extents = zip(corner, (1,) * added_dims + part.shape, region, strict=True)
            overlap = [slice(max(start, own.start), min(start + size, own.stop)) for start, size, own in extents]
            if any(span.start >= span.stop for span in overlap):
                continue

            values = self._read(part, _shift(overlap, corner)[added_dims:])
            if result is None:
                result = values.new_empty(_get_shape(region))
            # The parts may be stored in different precisions.
            result = result.to(torch.promote_types(result.dtype, values.dtype))
            result[_shift(overlap, tuple(span.start for span in region))] = values
        return torch.empty(_get_shape(region)) if result is None else result

    def _read_fp8(self, fp8: BlockFp8, region: Region) -> Tensor:
        """Return a region's float8 values times the scales of their blocks, in fp32."""
        codes, scales = fp8.parts
        *stack, rows, columns = region
        row_blocks = torch.arange(rows.start, rows.stop) // fp8.block_shape[0]
        column_blocks = torch.arange(columns.start, columns.stop) // fp8.block_shape[1]
        factors = self._read(scales, tuple(stack)).float()[..., row_blocks, :][..., column_blocks]
        return self._read(codes, region).float() * factors

    def _read_mxfp4(self, mxfp4: Mxfp4, region: Region) -> Tensor:
        """Return a region of a stack of experts in fp32. Only the experts in it are read."""
        from xbackend.libraries.transformers_conversion_compat import dequantize_mxfp4

        experts, rows, columns = region
        codes, scales = (self._read(part, (experts,)) for part in mxfp4.parts)
        return dequantize_mxfp4(codes, scales)[:, rows, columns]

    def _compute_in_full(self) -> Tensor:
        derivation = self._tensor.derivation
        assert isinstance(derivation, Computed | Nf4)
        values = [self._read(part, ()) for part in derivation.parts]
        if isinstance(derivation, Computed):
            return derivation.compute(values)
        parts = {part.key: value for part, value in zip(derivation.parts, values, strict=True)}
        return _dequantize_nf4(self._tensor, parts)


def _complete_region(index: slice | tuple[slice, ...], shape: tuple[int, ...]) -> Region:
    """Return an index with a start and a stop for every dimension."""
    slices = index if isinstance(index, tuple) else (index,)
    slices += (slice(None),) * (len(shape) - len(slices))
    return tuple(slice(*span.indices(size)[:2]) for span, size in zip(slices, shape, strict=True))


def _shift(region: list[slice], origin: tuple[int, ...]) -> Region:
    """Return a region in the coordinates that begin at `origin`."""
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(region, origin, strict=True))


def _get_shape(region: Region) -> list[int]:
    return [span.stop - span.start for span in region]


def _dequantize_nf4(tensor: StoredTensor, parts: dict[str, Tensor]) -> Tensor:
    """Return all of a matrix that bitsandbytes stored in NF4, in fp32. Quantizing that gives the same codes again."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    codes = parts.pop(tensor.key)
    state = QuantState.from_dict(parts, device=codes.device)
    state.dtype = torch.float32

    # bitsandbytes' kernels trust these sizes, and would read past the end of a shorter tensor.
    elements = math.prod(tensor.shape)
    if codes.nbytes != math.ceil(elements / 2) or state.absmax.numel() != math.ceil(elements / state.blocksize):
        raise InputError(f"{tensor.file}: {tensor.key} does not fit its NF4 settings. Download or copy it again.")

    # On CPUs with AVX-512, bitsandbytes 0.50 takes the wrong scales for some widths, unless each row is whole blocks.
    state.shape = torch.Size([state.absmax.numel(), state.blocksize])
    missing_bytes = state.shape.numel() // 2 - codes.nbytes
    padded_codes = torch.nn.functional.pad(codes.view(-1).view(torch.uint8), (0, missing_bytes))
    blocks: Tensor = dequantize_4bit(padded_codes.view(-1, 1), state)
    return blocks.view(-1)[:elements].view(tensor.shape)
