"""Sketches are linear in a tensor's pieces, and keep its norm."""

import numpy as np
import pytest
import torch

from xbackend.pieces import Piece
from xbackend.verify.sketch import sketch


@pytest.mark.parametrize("shape", [(300,), (90, 70), (9, 8, 30), (3, 5), ()])
def test_the_sketches_of_pieces_add_up_to_the_sketch_of_their_tensor(shape):
    unsharded = Piece.unsharded("w", torch.randn(shape))

    terms = [sketch(part) for part in unsharded.split_rows(7)]

    assert np.allclose(sum(terms), sketch(unsharded))


def random_matrix(kind):
    """Return a random matrix that is dense, has rank one, or is zero outside one row or one element."""
    if kind == "rank one":
        return torch.randn(200, 1) * torch.randn(1, 150)

    matrix = torch.randn(200, 150)
    if kind in ("one row", "one element"):
        matrix[1:] = 0
    if kind == "one element":
        matrix[0, 1:] = 0
    return matrix


@pytest.mark.parametrize("kind", ["dense", "rank one", "one row", "one element"])
def test_a_sketch_keeps_a_tensors_norm_to_about_a_tenth(kind):
    torch.manual_seed(0)
    matrix = random_matrix(kind)

    # A tensor's name seeds its sketch, so each name is an independent draw.
    sketches = [sketch(Piece.unsharded(f"w{number}", matrix)) for number in range(100)]
    errors = np.linalg.norm(sketches, axis=1) / matrix.norm().item() - 1

    assert np.sqrt(np.mean(errors**2)) < 0.1
    assert np.abs(errors).max() < 0.35
