"""Find the valid values nearest to an invalid one, so that an error message can suggest them."""

import math
from collections.abc import Iterable


def divisors(number: int) -> list[int]:
    """Return every divisor of `number`, in rising order."""
    found = set()
    for candidate in range(1, math.isqrt(number) + 1):
        if number % candidate == 0:
            found.add(candidate)
            found.add(number // candidate)
    return sorted(found)


def format_nearest(value: int, valid: Iterable[int]) -> str:
    """Return the valid values just below and just above `value` as text, such as "2 or 4"."""
    options = sorted(valid)
    below = [option for option in options if option < value]
    above = [option for option in options if option > value]
    return " or ".join(str(option) for option in below[-1:] + above[:1])


def format_nearest_multiples(value: int, factor: int) -> str:
    """Return the positive multiples of `factor` around `value` as text, such as "8 or 12" for 10 and 4."""
    lower = max(value // factor, 1) * factor
    upper = (value // factor + 1) * factor
    return format_nearest(value, [lower, upper])
