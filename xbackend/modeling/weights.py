"""Filling a rank's pieces with their starting weights, random or pretrained.

A piece is a rank's rectangular share of one tensor. No rank draws or reads much more than its own pieces.

`piece.view` is the rank's memory to fill, and `piece.slices` selects the same region of the unsharded tensor. A
`StoredTensor` is an entry of a safetensors header: a file, a key and a shape. LoRA's `down` matrix is A, and `up` is B.
"""

import contextlib
import fnmatch
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xbackend.errors import InputError
from xbackend.family import Family, Initial
from xbackend.job.adapters import LORA_MATRIX_SUFFIXES, adapter_tensors, base_model_name, folded_scale
from xbackend.job.lora import LoraSettings
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.pieces import Piece
from xbackend.seeds import derive_seed

#: A tensor is drawn in blocks of complete rows with about this many elements, each from a seed of its own. So a rank
#: draws only the blocks that its piece touches. Changing this number changes every random model.
_BLOCK_ELEMENTS = 1 << 18
#: The standard deviation that `no_zeros` gives a tensor which would otherwise be constant.
_NO_ZEROS_STD = 0.02
#: A uniform distribution of this width has a standard deviation of 1.
_UNIT_UNIFORM_WIDTH = math.sqrt(12)


class _LazyTensor(Protocol):
    """A tensor in a safetensors file, of which indexing reads only the selected part."""

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor: ...


class _FullTensor(NamedTuple):
    """The unsharded tensor that a piece is a part of."""

    name: str
    shape: tuple[int, ...]


def fill_random(pieces: Iterable[Piece], family: Family, seed: int, no_zeros: bool = False) -> None:
    """Fill pieces from the family's initial distributions. The values depend only on `seed` and the tensor's name.

    `no_zeros` also randomizes biases and norms, whose constant start would hide a mistake in sharding them.
    """
    for piece in pieces:
        initial = family.initial(piece.name)
        if no_zeros:
            initial = Initial(initial.mean, initial.std or _NO_ZEROS_STD)

        if initial.std == 0:
            piece.view.fill_(initial.mean)
        else:
            _draw_piece(piece, initial, seed)


def _draw_piece(piece: Piece, initial: Initial, seed: int) -> None:
    """Fill one piece with its share of a random tensor, block by block. A scalar counts as one row."""
    view = torch.atleast_1d(piece.view)
    rows, *other_dims = piece.slices or (slice(0, 1),)
    row_shape = piece.full_shape[1:]
    rows_per_block = max(1, _BLOCK_ELEMENTS // math.prod(row_shape))

    first_block_start = rows.start - rows.start % rows_per_block
    for block_start in range(first_block_start, rows.stop, rows_per_block):
        # The piece has the block's rows from `start` to `stop`. Earlier rows are drawn too, and then dropped.
        start = max(block_start, rows.start)
        stop = min(block_start + rows_per_block, rows.stop)
        block_seed = derive_seed(seed, "weight", piece.name, block_start)
        block = _draw_standardized((stop - block_start, *row_shape), block_seed, is_uniform=initial.uniform)

        own_share = (slice(start - block_start, None), *other_dims)
        values = block[own_share] * np.float32(initial.std) + np.float32(initial.mean)
        view[start - rows.start : stop - rows.start] = torch.from_numpy(values)

    # An embedding's padding row starts at zero.
    if initial.zero_row is not None and rows.start <= initial.zero_row < rows.stop:
        view[initial.zero_row - rows.start] = 0


def _draw_standardized(shape: tuple[int, ...], seed: int, *, is_uniform: bool) -> NDArray[np.float32]:
    """Draw normal or uniform numbers with a mean of 0 and a standard deviation of 1."""
    # NumPy draws them, because torch draws other normal numbers on ARM hosts than on x86.
    generator = np.random.Generator(np.random.PCG64(seed))
    if is_uniform:
        centered = generator.random(shape, dtype=np.float32) - np.float32(0.5)
        return centered * np.float32(_UNIT_UNIFORM_WIDTH)
    return generator.standard_normal(shape, dtype=np.float32)


def fill_pretrained(
    pieces: Iterable[Piece], family: Family, path: Path, stored: Mapping[str, StoredTensor] | None = None
) -> None:
    """Fill pieces from the safetensors at `path`. `stored` lists those tensors, if their headers have been read."""
    stored = stored or stored_weights(path)
    for tensor, tensor_pieces in itertools.groupby(pieces, key=_full_tensor_of):
        found = find_pretrained(tensor.name, tensor.shape, family=family, path=path, stored=stored)
        with _open_tensor(found) as values:
            for piece in tensor_pieces:
                piece.view.copy_(values[piece.slices])


def fill_merged(pieces: Iterable[Piece], family: Family, path: Path, adapter: LoraSettings) -> None:
    """Fill pieces with the pretrained weights at `path` plus a stored adapter, added in fp32 as PEFT merges it."""
    assert adapter.adapter is not None
    stored = stored_weights(path)
    matrices = adapter_tensors(adapter.adapter)
    down_suffix, up_suffix = LORA_MATRIX_SUFFIXES

    for piece in pieces:
        layer = piece.name.removesuffix(".weight")
        if layer + down_suffix not in matrices:
            fill_pretrained([piece], family, path=path, stored=stored)
            continue

        product = _lora_product(
            piece,
            down=matrices[layer + down_suffix],
            up=matrices[layer + up_suffix],
            is_transposed=_has_transposed_weight(family, layer),
        )
        found = find_pretrained(piece.name, piece.full_shape, family=family, path=path, stored=stored)
        with _open_tensor(found) as values:
            piece.view.copy_(values[piece.slices].float() + adapter.scale * product)


def _has_transposed_weight(family: Family, layer: str) -> bool:
    """Return whether the linear layer keeps its weight as (inputs, outputs), as those of GPT-2 do."""
    linears = (*family.plan.columns, *family.plan.rows)
    return any(linear.transposed and fnmatch.fnmatchcase(layer, linear.pattern) for linear in linears)


def _lora_product(piece: Piece, *, down: StoredTensor, up: StoredTensor, is_transposed: bool) -> Tensor:
    """Return the piece's share of `up @ down` in fp32. `up` is (outputs, rank), and `down` is (rank, inputs)."""
    rows, columns = piece.slices
    with _open_tensor(down) as down_values, _open_tensor(up) as up_values:
        if is_transposed:
            return (up_values[columns].float() @ down_values[:, rows].float()).T
        return up_values[rows].float() @ down_values[:, columns].float()


def fill_adapter(pieces: Iterable[Piece], weights: Path, source: str | None) -> None:
    """Fill the pieces of LoRA's matrices from the adapter file `weights`. `source` names the job's model in errors."""
    stored = adapter_tensors(weights)
    # An export may have multiplied the adapter's scale into its matrices, which is undone here.
    factors = folded_scale(weights)

    for tensor, tensor_pieces in itertools.groupby(pieces, key=_full_tensor_of):
        suffix = next(suffix for suffix in LORA_MATRIX_SUFFIXES if tensor.name.endswith(suffix))
        factor = factors.get(suffix, 1.0)
        found = find_in_adapter(tensor.name, tensor.shape, weights=weights, stored=stored, source=source)
        with _open_tensor(found) as values:
            for piece in tensor_pieces:
                piece.view.copy_(values[piece.slices].float() / factor)


def find_pretrained(
    name: str, shape: tuple[int, ...], *, family: Family, path: Path, stored: Mapping[str, StoredTensor]
) -> StoredTensor:
    """Return where the source at `path` keeps the model's tensor `name`. Raises InputError if it has none that fits."""
    advice = 'Make model.config match the files, or set model.init = "random".'
    return _find_tensor(name, shape, stored_names=family.stored_names(name), stored=stored, path=path, advice=advice)


def find_in_adapter(
    name: str, shape: tuple[int, ...], *, weights: Path, stored: Mapping[str, StoredTensor], source: str | None
) -> StoredTensor:
    """Return where the adapter file `weights` keeps the LoRA matrix `name`. Raises InputError if none fits."""
    advice = (
        f"The adapter was made for {base_model_name(weights)}, and the job's model is {source or 'its model.config'}."
    )
    return _find_tensor(name, shape, stored_names=[name], stored=stored, path=weights, advice=advice)


def _find_tensor(
    name: str,
    shape: tuple[int, ...],
    *,
    stored_names: Sequence[str],
    stored: Mapping[str, StoredTensor],
    path: Path,
    advice: str,
) -> StoredTensor:
    """Return the tensor under the first of `stored_names` that exists, and check its shape. `advice` ends an error."""
    present_names = [stored_name for stored_name in stored_names if stored_name in stored]
    if not present_names:
        raise InputError(f"{path} has no weights for {name}. {advice}")

    key = present_names[0]
    tensor = stored[key]
    if tensor.shape != shape:
        raise InputError(f"{tensor.file}: {key} has the shape {tensor.shape}, but the model needs {shape}. {advice}")
    return tensor


def _full_tensor_of(piece: Piece) -> _FullTensor:
    return _FullTensor(name=piece.name, shape=piece.full_shape)


@contextlib.contextmanager
def _open_tensor(tensor: StoredTensor) -> Iterator[_LazyTensor]:
    """Open a stored tensor for reading parts of it. A failure to read it raises InputError."""
    try:
        # The file is opened for each tensor, since its mapped pages count as this process's memory until it closes.
        with safe_open(tensor.file, framework="pt") as file:
            yield file.get_slice(tensor.key)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{tensor.file} cannot be read ({error}). Download or copy it again.") from None
