"""Converts metric curves to SVG path data, which the report's HTML template draws.

A long curve is divided into bins of neighbouring steps. Each bin is drawn as its mean and its range, so that no spike
is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from xbackend.report.axes import Axis, PixelRange, build_linear_axis, build_logarithmic_axis, build_step_axis
from xbackend.report.history import list_restarts
from xbackend.report.runs import ReportedRun
from xbackend.verify.curves import Series, Steps, Values

_MAX_BINS_PER_LINE = 240
_MIN_BINS_PER_LINE = 30
_MAX_BINS_PER_CHART = 1200
#: Values that differ by more than this factor would flatten a linear axis.
_MAX_LINEAR_RATIO = 20
#: A line with at most this many points has a dot at each.
_MAX_DOTS = 30
_GAP_MARK_LENGTH = 8
#: Smaller magnitudes are drawn as 0 and larger ones are clipped, so that sums and ratios cannot overflow.
_MIN_MAGNITUDE = 1e-100
_MAX_MAGNITUDE = 1e100


@dataclass(frozen=True)
class Frame:
    """The size of a chart's picture, and the edges of the plot inside it, in SVG units from the top left."""

    width: int = 560
    height: int = 250
    left: int = 58
    right: int = 540
    top: int = 12
    bottom: int = 226


FRAME = Frame()


class Scale(Enum):
    """How a chart's vertical axis is chosen."""

    LINEAR = auto()
    LINEAR_FROM_ZERO = auto()
    LOGARITHMIC_IF_WIDE = auto()


@dataclass(frozen=True)
class Curve:
    """One metric of one run."""

    run: ReportedRun
    series: Series
    #: The name of a secondary metric, such as "test" in the chart of the validation loss. Empty for the main metric.
    label: str = ""


@dataclass(frozen=True)
class Line:
    """A curve as it is drawn. Each string is the `d` attribute of an SVG path, or is empty if there is none to draw."""

    curve: Curve
    #: The line through the mean of each bin.
    mean: str
    #: The area between the lowest and the highest value of each bin. It is empty if every step has its own bin.
    band: str
    dots: str
    #: A short mark at each step whose value is null or not finite.
    gaps: str
    #: A vertical rule at each restart of the run.
    restarts: str
    #: What page.js shows under the pointer for each bin: `[x, first step, last step, mean]`. A bin of several steps
    #: also has `lowest, highest, step of the highest`.
    readings: list[list[float]]


@dataclass(frozen=True)
class Chart:
    """One chart of the page, with a line for each curve."""

    title: str
    x_axis: Axis
    y_axis: Axis
    lines: list[Line]


@dataclass(frozen=True)
class _Bins:
    """The finite values of a curve, gathered into bins of neighbouring steps. Each array has shape (bins,)."""

    first_step: Steps
    last_step: Steps
    mean: Values
    lowest: Values
    highest: Values
    step_of_highest: Steps


def draw_chart(title: str, curves: Sequence[Curve], scale: Scale) -> Chart | None:
    """Draw the curves on common axes. Returns None if none of them has any step."""
    curves = [curve for curve in curves if curve.series.steps.size]
    if not curves:
        return None

    bin_count = min(_MAX_BINS_PER_LINE, _MAX_BINS_PER_CHART // len(curves))
    bin_count = max(bin_count, _MIN_BINS_PER_LINE)
    bins_by_curve = [_gather_into_bins(curve.series.finite(), bin_count) for curve in curves]

    first_step = min(int(curve.series.steps[0]) for curve in curves)
    last_step = max(int(curve.series.steps[-1]) for curve in curves)
    x_axis = build_step_axis(first_step, last_step, PixelRange(FRAME.left, FRAME.right))
    y_axis = _build_value_axis(bins_by_curve, scale)

    lines = []
    for curve, bins in zip(curves, bins_by_curve, strict=True):
        lines.append(_draw_line(curve, bins, x_axis=x_axis, y_axis=y_axis))
    return Chart(title, x_axis=x_axis, y_axis=y_axis, lines=lines)


def _gather_into_bins(series: Series, bin_count: int) -> _Bins:
    """Divide the series' range of steps into up to `bin_count` bins of equal width, and drop the empty ones."""
    steps = series.steps
    values = series.values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    values = np.where(np.abs(values) < _MIN_MAGNITUDE, 0, values)
    if steps.size <= bin_count:
        return _Bins(
            first_step=steps, last_step=steps, mean=values, lowest=values, highest=values, step_of_highest=steps
        )

    bin_edges = np.linspace(steps[0], steps[-1], bin_count, endpoint=False)
    starts = np.unique(np.searchsorted(steps, bin_edges))
    stops = np.append(starts[1:], steps.size)
    peaks = [start + values[start:stop].argmax() for start, stop in zip(starts, stops, strict=True)]
    return _Bins(
        first_step=steps[starts],
        last_step=steps[stops - 1],
        mean=np.add.reduceat(values, starts) / (stops - starts),
        lowest=np.minimum.reduceat(values, starts),
        highest=values[peaks],
        step_of_highest=steps[peaks],
    )


def _build_value_axis(bins_by_curve: Sequence[_Bins], scale: Scale) -> Axis:
    """Return a vertical axis that has room for every finite value."""
    lowest = np.concatenate([bins.lowest for bins in bins_by_curve])
    highest = np.concatenate([bins.highest for bins in bins_by_curve])
    low = float(lowest.min()) if lowest.size else 0.0
    high = float(highest.max()) if highest.size else 1.0

    pixel_range = PixelRange(FRAME.bottom, FRAME.top)
    if scale is Scale.LOGARITHMIC_IF_WIDE and 0 < low < high / _MAX_LINEAR_RATIO:
        return build_logarithmic_axis(low, high, pixel_range)
    if scale is Scale.LINEAR_FROM_ZERO:
        low = min(low, 0)
    return build_linear_axis(low, high, pixel_range)


def _draw_line(curve: Curve, bins: _Bins, *, x_axis: Axis, y_axis: Axis) -> Line:
    """Return the SVG paths of one curve, whose finite values are in `bins`. `Line` describes each path."""
    x_positions = x_axis.position_of((bins.first_step + bins.last_step) / 2)
    mean_points = _format_points(x_positions, y_axis.position_of(bins.mean))
    mean = f"M{' '.join(mean_points)}" if mean_points else ""

    band = ""
    if np.any(bins.first_step < bins.last_step):
        upper_edge = _format_points(x_positions, y_axis.position_of(bins.highest))
        lower_edge = _format_points(x_positions, y_axis.position_of(bins.lowest))
        outline = upper_edge + lower_edge[::-1]
        band = f"M{' '.join(outline)}Z"

    dots = ""
    if len(mean_points) <= _MAX_DOTS:
        # A segment of no length shows as a dot through its round caps.
        dots = "".join(f"M{point}h0" for point in mean_points)

    is_gap = ~np.isfinite(curve.series.values)
    gaps = _draw_vertical_marks(x_axis, curve.series.steps[is_gap], _GAP_MARK_LENGTH)

    # The run's main curve in this chart already shows its restarts.
    restarts = "" if curve.label else _draw_restarts(curve.run, x_axis)
    readings = _build_tooltip_rows(bins, x_positions)
    return Line(curve, mean=mean, band=band, dots=dots, gaps=gaps, restarts=restarts, readings=readings)


def _draw_restarts(run: ReportedRun, x_axis: Axis) -> str:
    """Return an SVG path with a full-height vertical line at each restart of `run` that lies on `x_axis`."""
    steps = []
    for event in list_restarts(run.events):
        # An event's step is the last update before it, so a restart just before the first step still belongs here.
        if event.step is not None and x_axis.low - 1 <= event.step <= x_axis.high:
            steps.append(event.step)
    return _draw_vertical_marks(x_axis, np.array(steps, np.int64), FRAME.bottom - FRAME.top)


def _build_tooltip_rows(bins: _Bins, x_positions: Values) -> list[list[float]]:
    """Return the numbers that page.js shows for each bin, in the order that `Line.readings` describes."""
    readings = []
    for index, x_position in enumerate(x_positions.tolist()):
        first_step = int(bins.first_step[index])
        last_step = int(bins.last_step[index])
        reading = [round(x_position, 1), first_step, last_step, _round_to_five_digits(bins.mean[index])]
        if first_step < last_step:
            reading.append(_round_to_five_digits(bins.lowest[index]))
            reading.append(_round_to_five_digits(bins.highest[index]))
            reading.append(int(bins.step_of_highest[index]))
        readings.append(reading)
    return readings


def _format_points(x_positions: Values, y_positions: Values) -> list[str]:
    return [f"{x:.1f},{y:.1f}" for x, y in zip(x_positions, y_positions, strict=True)]


def _draw_vertical_marks(x_axis: Axis, steps: Steps, length: int) -> str:
    """Return a path with a vertical line down from the plot's top at each step. Lines on one pixel are merged."""
    x_positions = np.unique(x_axis.position_of(steps).round())
    return "".join(f"M{x:.0f},{FRAME.top}v{length}" for x in x_positions)


def _round_to_five_digits(value: float) -> float:
    return float(f"{value:.5g}")
