"""Builds the axes of the report's charts, which map values to SVG coordinates and have ticks at round values."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

#: A linear axis is cut into at most about this many intervals, each a power of ten times a round multiple.
_MAX_INTERVALS = 6
_ROUND_MULTIPLES = (1, 2, 5)
#: A logarithmic axis has ticks at the round multiples if its limits differ by less than this factor.
_MAX_RATIO_WITH_MULTIPLES = 500
#: A logarithmic axis with this many powers of ten or more skips some.
_MAX_POWERS = 8

#: An axis reaches beyond its values at each end by this share of their range.
_LINEAR_MARGIN = 0.05
_LOGARITHMIC_MARGIN = 0.04
#: Relative differences below this are rounding errors.
_EPSILON = 1e-9
#: A round interval is accepted if it is at least this share of the wanted one, to allow for rounding errors.
_INTERVAL_SLACK = 0.999

#: Labels outside this range of magnitudes are written with an exponent.
_MIN_PLAIN_MAGNITUDE = 1e-3
_MAX_PLAIN_MAGNITUDE = 1e12
_SUFFIX_BY_UNIT = {1e9: "G", 1e6: "M", 1e3: "k"}


@dataclass(frozen=True)
class PixelRange:
    """The SVG coordinates of an axis's lowest and highest value. For a vertical axis, `start` is the larger one."""

    start: float
    end: float


@dataclass(frozen=True)
class Axis:
    """A range of values, and the SVG coordinates that it is mapped to."""

    low: float
    high: float
    pixel_range: PixelRange
    #: The label of each tick, by its value.
    ticks: dict[float, str]
    is_logarithmic: bool = False

    def position_of(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return the position of each value in the picture. A value beyond the axis is put at the axis's end."""
        scale = np.log10 if self.is_logarithmic else np.asarray
        clipped = np.clip(np.asarray(values, float), self.low, self.high)
        fraction = (scale(clipped) - scale(self.low)) / (scale(self.high) - scale(self.low))

        length = self.pixel_range.end - self.pixel_range.start
        return np.asarray(self.pixel_range.start + fraction * length)


def build_step_axis(first: int, last: int, pixel_range: PixelRange) -> Axis:
    """Return an axis from the step `first` to the step `last`, with ticks at whole numbers."""
    if first == last:
        first -= 1
        last += 1
    return Axis(first, last, pixel_range, ticks=_choose_linear_ticks(first, last, min_interval=1))


def build_linear_axis(low: float, high: float, pixel_range: PixelRange) -> Axis:
    """Return a linear axis with a margin around `low` and `high`. The margin does not take positive values below 0."""
    magnitude = max(abs(low), abs(high))
    value_range = high - low
    if value_range <= _EPSILON * magnitude:
        # The values are all the same, so the axis takes its size from their magnitude.
        value_range = magnitude or 1
    margin = _LINEAR_MARGIN * value_range

    axis_low = low - margin
    if low >= 0 and high > 0:
        axis_low = max(axis_low, 0)
    axis_high = high + margin
    return Axis(axis_low, axis_high, pixel_range, ticks=_choose_linear_ticks(axis_low, axis_high))


def build_logarithmic_axis(low: float, high: float, pixel_range: PixelRange) -> Axis:
    """Return a logarithmic axis with a margin around `low` and `high`, which must be positive."""
    margin_factor = (high / low) ** _LOGARITHMIC_MARGIN
    axis_low = low / margin_factor
    axis_high = high * margin_factor
    return Axis(
        axis_low, axis_high, pixel_range, ticks=_choose_logarithmic_ticks(axis_low, axis_high), is_logarithmic=True
    )


def _choose_linear_ticks(low: float, high: float, min_interval: float = 0) -> dict[float, str]:
    """Return labels by value for evenly spaced round ticks: 0 to 10 gives 0, 2, 4, 6, 8 and 10."""
    wanted_interval = max((high - low) / _MAX_INTERVALS, min_interval)
    interval = _round_up(wanted_interval)

    ticks = {}
    for index in range(math.ceil(low / interval), math.floor(high / interval) + 1):
        value = index * interval
        ticks[value] = _format_tick(value, interval)
    return ticks


def _round_up(interval: float) -> float:
    """Return the smallest number like 0.1, 2 or 500 that is at least `interval`."""
    power_of_ten = 10.0 ** math.floor(math.log10(interval))
    for multiple in _ROUND_MULTIPLES:
        if power_of_ten * multiple >= interval * _INTERVAL_SLACK:
            return power_of_ten * multiple
    return power_of_ten * 10


def _choose_logarithmic_ticks(low: float, high: float) -> dict[float, str]:
    """Return labels by value for ticks such as 1, 2, 5, 10, 20, or only at powers of ten on a wide axis."""
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    exponent_stride = len(exponents) // _MAX_POWERS + 1
    multiples = _ROUND_MULTIPLES if high / low < _MAX_RATIO_WITH_MULTIPLES else (1,)

    ticks = {}
    for exponent in exponents[::exponent_stride]:
        for multiple in multiples:
            value = multiple * 10.0**exponent
            if low <= value <= high:
                ticks[value] = _format_tick(value, interval=value)
    return ticks


def _format_tick(value: float, interval: float) -> str:
    """Write `value` as `2.5k` or `3e-5`, with enough digits to tell it from a tick that is `interval` away."""
    if value == 0:
        return "0"

    magnitude = abs(value)
    if not _MIN_PLAIN_MAGNITUDE <= magnitude < _MAX_PLAIN_MAGNITUDE:
        decimals = max(_decimal_exponent(magnitude) - _decimal_exponent(interval), 0)
        mantissa, _, exponent = f"{value:.{decimals}e}".partition("e")
        return f"{float(mantissa):.12g}e{int(exponent)}"

    for unit, suffix in _SUFFIX_BY_UNIT.items():
        needs_at_most_one_decimal = interval >= unit / 10
        if magnitude >= unit and needs_at_most_one_decimal:
            return f"{value / unit:,.12g}{suffix}"
    return f"{value:,.12g}"


def _decimal_exponent(magnitude: float) -> int:
    """Return `floor(log10(magnitude))`, allowing for rounding errors: both 100 and 99.9999999999 give 2."""
    return math.floor(math.log10(magnitude) + _EPSILON)
