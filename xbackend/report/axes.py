"""A chart's axes: from values to positions, with round ticks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_TICKS = 5
_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    #: The positions of `low` and of `high`.
    start: float
    end: float
    ticks: dict[float, str]
    is_logarithmic: bool = False

    def at(self, values: ArrayLike) -> NDArray[np.float64]:
        scale = np.log10 if self.is_logarithmic else np.asarray
        low, high = scale(self.low), scale(self.high)
        share = (scale(np.clip(np.asarray(values, float), self.low, self.high)) - low) / (high - low)
        return np.asarray(self.start + share * (self.end - self.start))


def step_axis(first: int, last: int, start: float, end: float) -> Axis:
    low, high = (first - 1, last + 1) if first == last else (first, last)
    return Axis(low, high, start, end, _round_ticks(low, high, finest=1))


def value_axis(low: float, high: float, start: float, end: float, is_logarithmic: bool) -> Axis:
    if is_logarithmic:
        low, high = low / (high / low) ** 0.04, high * (high / low) ** 0.04
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        multiples = (1, 2, 5) if high / low < 500 else (1,)
        ticks = [m * 10.0**power for power in powers[:: len(powers) // 8 + 1] for m in multiples]
        return Axis(low, high, start, end, {x: _label(x, x) for x in ticks if low <= x <= high}, True)
    size = max(abs(low), abs(high))
    margin = 0.05 * (high - low if high - low > 1e-9 * size else size or 1)
    low, high = max(low - margin, 0) if low >= 0 < high else low - margin, high + margin
    return Axis(low, high, start, end, _round_ticks(low, high))


def _round_ticks(low: float, high: float, finest: float = 0) -> dict[float, str]:
    rough = max((high - low) / (_TICKS + 1), finest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough * 0.999)
    return {n * gap: _label(n * gap, gap) for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)}


def _label(value: float, gap: float) -> str:
    """With as many digits as tell it from its neighbours."""
    if not value:
        return "0"
    digits = math.floor(math.log10(abs(value)) + 1e-9) - math.floor(math.log10(gap) + 1e-9)
    if not 1e-3 <= abs(value) < 1e12:
        mantissa, _, exponent = f"{value:.{max(digits, 0)}e}".partition("e")
        return f"{float(mantissa):.12g}e{int(exponent)}"
    unit, suffix = next((pair for pair in _SUFFIXES if abs(value) >= pair[0] and gap >= pair[0] / 10), (1, ""))
    return f"{value / unit:,.12g}{suffix}"
