"""How far a number or a vector is from its expected value.

Every function returns infinity where a value is not finite. A NaN would pass any check of the form `error > tolerance`.
"""

import math

import numpy as np

from xbackend.verify.trace import Vector


def relative_error(value: float, expected: float) -> float:
    """Return |value - expected| / |expected|. Two zeros have no error."""
    if not math.isfinite(value + expected):
        return math.inf
    if expected == 0:
        return 0.0 if value == 0 else math.inf
    return abs(value - expected) / abs(expected)


def as_fraction_of(distance: float, size: float) -> float:
    """Return `distance / size`, treating zeros and values that are not finite as `relative_error` does."""
    return relative_error(size + distance, size)


def vector_distance(values: Vector, expected: Vector) -> float:
    """Return the Euclidean distance between two vectors."""
    distance = float(np.linalg.norm(values - expected))
    return distance if math.isfinite(distance) else math.inf


def relative_distance(values: Vector, expected: Vector) -> float:
    """Return the Euclidean distance between two vectors, as a fraction of the norm of `expected`."""
    expected_norm = float(np.linalg.norm(expected))
    return as_fraction_of(vector_distance(values, expected), expected_norm)
