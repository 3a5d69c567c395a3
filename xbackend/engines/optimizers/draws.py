"""Seeding the global generators of Python and NumPy, from which some optimizers draw, such as Kron."""

import random

import numpy as np


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
