"""Sketches: a few hundred numbers that stand for a tensor, and from which distances between tensors follow.

Each element is added, with a random sign, to one of `SIZE` sums. That is linear, so ranks sketch their own pieces and
add up the results; and the distance between two sketches estimates that between the tensors, to about a tenth of
itself, however small it is. Recorded traces hold sketches, so the rule must not change.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend.pieces import Piece
from xbackend.seeds import derive_seed

SIZE = 256
_PART_ELEMENTS = 1 << 20


def sketch(piece: Piece) -> NDArray[np.float64]:
    """The piece's share of its tensor's sketch. A tensor of up to `SIZE` elements is its own sketch."""
    if math.prod(piece.full_shape) <= SIZE:
        whole = np.zeros(piece.full_shape)
        whole[piece.slices] = _values(piece)
        return whole.reshape(-1)
    # An element's code is the XOR of one per index. Its low bits pick the sum, and the next one the sign.
    codes = [_codes(piece.name, dim, size) for dim, size in enumerate(piece.full_shape)]
    sums = np.zeros(2 * SIZE)
    for part in piece.parts(_PART_ELEMENTS):
        combined = np.zeros((), np.uint16)
        for per_index, span in zip(codes, part.slices, strict=True):
            combined = combined[..., None] ^ per_index[span]
        sums += np.bincount(combined.reshape(-1), _values(part).reshape(-1), 2 * SIZE)
    return sums[:SIZE] - sums[SIZE:]


def sketch_together(pieces: Iterable[Piece]) -> NDArray[np.float64]:
    """This rank's share of one sketch for all the trained tensors."""
    total = np.zeros(SIZE)
    for piece in pieces:
        if not piece.is_replica and not piece.is_frozen:
            own = sketch(piece)
            total[: len(own)] += own
    return total


def _values(piece: Piece) -> NDArray[Any]:
    return piece.view.float().cpu().numpy()


def _codes(name: str, dim: int, size: int) -> NDArray[np.uint16]:
    # The raw stream, which NumPy promises never to change.
    return (np.random.PCG64(derive_seed("sketch", name, dim)).random_raw(size) % (2 * SIZE)).astype(np.uint16)
