"""Seeding the global generators of Python and NumPy, from which some optimizers, such as Kron, draw."""

import random

import numpy as np

#: NumPy's global generator takes only seeds below this.
_NUMPY_SEED_LIMIT = 2**32


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % _NUMPY_SEED_LIMIT)
