"""Fills one rank's shards with their starting weights, random or pretrained.

Each `Piece` is one shard. `piece.view` is the memory to fill, and `piece.slices` selects the same region of the
unsharded tensor. No rank draws or reads much more than its own shards.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from xbackend.family import Family, Initial
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.modeling.stored_tensors import find_pretrained, open_tensor
from xbackend.pieces import Piece
from xbackend.seeds import derive_seed

#: A tensor is drawn in blocks of complete rows with about this many elements, each from a seed of its own. So a rank
#: draws only the blocks that its piece touches. Changing this number changes every random model.
_BLOCK_ELEMENTS = 1 << 18
#: The standard deviation that `no_zeros` gives a tensor which would otherwise be constant.
_NO_ZEROS_STD = 0.02
#: A uniform distribution of this width has a standard deviation of 1.
_UNIT_UNIFORM_WIDTH = math.sqrt(12)


def fill_random(pieces: Iterable[Piece], family: Family, seed: int, *, no_zeros: bool = False) -> None:
    """Fill pieces from the family's initial distributions. The values depend only on `seed` and the tensor's name.

    `no_zeros` also randomizes biases and norms, whose constant start would hide a mistake in sharding them.
    """
    for piece in pieces:
        initial = family.initial(piece.name)
        if initial.compute is not None:
            piece.view.copy_(_compute_whole(initial.compute, piece.name, seed)[piece.slices])
            continue
        if no_zeros:
            initial = Initial(initial.mean, initial.std or _NO_ZEROS_STD)

        if initial.std == 0:
            piece.view.fill_(initial.mean)
        else:
            _draw_piece(piece, initial, seed)


def _compute_whole(compute: Callable[[], torch.Tensor], name: str, seed: int) -> torch.Tensor:
    """Return the unsharded values of a tensor that has no plain distribution. Its zeros stay: it may be a mask."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weight", name))
        return compute()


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
    for (name, shape), tensor_pieces in itertools.groupby(pieces, key=lambda piece: (piece.name, piece.full_shape)):
        found = find_pretrained(name, shape, family=family, path=path, stored=stored)
        with open_tensor(found) as values:
            for piece in tensor_pieces:
                piece.view.copy_(values[piece.slices])
