"""Count sketches: a few hundred numbers that stand for a tensor, and from which distances between tensors follow.

Each element of a tensor is added, with a random sign, to one of `SKETCH_SIZE` sums. That is linear, so ranks sketch
their own pieces and add up the results. The distance between two sketches estimates the distance between the tensors to
about a tenth of itself, however small it is. Recorded traces hold sketches, so the rule must not change.

A `Piece` is the part of a tensor that one rank stores. `view` is its data, `full_shape` is the shape of the unsharded
tensor, and `slices` is the piece's position within that.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from xbackend.pieces import Piece
from xbackend.seeds import derive_seed

SKETCH_SIZE = 256
#: Each sum has two bins: one for the elements that are added, and one for those that are subtracted.
_BIN_COUNT = 2 * SKETCH_SIZE
#: A large piece is sketched in parts of this many elements, which bounds the temporary memory.
_PART_ELEMENTS = 1 << 20


def sketch(piece: Piece) -> NDArray[np.float64]:
    """Return the piece's contribution to its tensor's sketch, which is the sum over pieces that cover the tensor.

    The result has `SKETCH_SIZE` elements. A tensor with no more elements than that is its own sketch, flattened.
    """
    if math.prod(piece.full_shape) <= SKETCH_SIZE:
        unsharded = np.zeros(piece.full_shape)
        unsharded[piece.slices] = _to_numpy(piece)
        return unsharded.reshape(-1)

    codes_per_dim = [_draw_index_codes(piece.name, dim, size) for dim, size in enumerate(piece.full_shape)]
    bin_sums = np.zeros(_BIN_COUNT)
    for part in piece.split_rows(_PART_ELEMENTS):
        # An element's bin is the XOR of the codes of its indices. Each iteration adds one of the part's dimensions.
        bins = np.zeros((), np.uint16)
        for codes, index_range in zip(codes_per_dim, part.slices, strict=True):
            bins = bins[..., None] ^ codes[index_range]

        values = _to_numpy(part).reshape(-1)
        bin_sums += np.bincount(bins.reshape(-1), weights=values, minlength=_BIN_COUNT)

    return bin_sums[:SKETCH_SIZE] - bin_sums[SKETCH_SIZE:]


def sketch_trained_weights(pieces: Iterable[Piece]) -> NDArray[np.float64]:
    """Return this rank's term in a single sketch of all the trained weights. Replicated pieces are left out."""
    total = np.zeros(SKETCH_SIZE)
    for piece in pieces:
        if piece.is_replica or piece.is_frozen:
            continue
        term = sketch(piece)
        total[: len(term)] += term
    return total


def _to_numpy(piece: Piece) -> NDArray[np.float32]:
    return piece.view.float().cpu().numpy()


def _draw_index_codes(tensor_name: str, dim: int, size: int) -> NDArray[np.uint16]:
    """Return a number below `_BIN_COUNT` for each index along one dimension. The arguments alone decide them."""
    generator = np.random.PCG64(derive_seed("sketch", tensor_name, dim))
    # NumPy promises never to change the raw stream, which it does not promise for its distributions.
    raw_numbers = generator.random_raw(size)
    return (raw_numbers % _BIN_COUNT).astype(np.uint16)
