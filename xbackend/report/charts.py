"""Curves as SVG paths. A long one is cut into spans, each drawn as its mean and its range, so no spike is lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from xbackend.report.axes import Axis, step_axis, value_axis
from xbackend.report.history import restarts
from xbackend.report.runs import Run
from xbackend.verify.curves import Series, Steps, Values

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 250, 58, 540, 12, 226
#: Spans for one line, and for all the lines of a chart.
_SPANS, _CHART_SPANS, _FEWEST_SPANS = 240, 1200, 30
#: Values further apart than this factor would flatten a linear axis.
_WIDE = 20
_MOST_DOTS = 30
#: Sums, differences and ratios of values within these stay finite.
_SMALLEST, _LARGEST = 1e-100, 1e100

Scale = Literal["linear", "from zero", "logarithmic if wide"]


@dataclass(frozen=True)
class Curve:
    run: Run
    series: Series
    #: Which figure, where a chart has several.
    label: str = ""


@dataclass(frozen=True)
class Line:
    curve: Curve
    mean: str
    #: Empty where every update is drawn.
    band: str
    dots: str
    #: A tick for each place where a value is null or not finite.
    gaps: str
    restarts: str
    #: For the pointer: [x, first step, last step, mean], and for a span its lowest, its highest and the step of that.
    readings: list[list[float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line]


@dataclass(frozen=True)
class _Spans:
    first: Steps
    last: Steps
    mean: Values
    lowest: Values
    highest: Values
    highest_at: Steps


def chart(title: str, curves: Sequence[Curve], scale: Scale) -> Chart | None:
    """None if there is nothing to draw."""
    curves = [curve for curve in curves if curve.series.steps.size]
    if not curves:
        return None
    count = max(min(_SPANS, _CHART_SPANS // len(curves)), _FEWEST_SPANS)
    spans = [_spans(curve.series.finite(), count) for curve in curves]
    low = min((float(span.lowest.min()) for span in spans if span.first.size), default=0.0)
    high = max((float(span.highest.max()) for span in spans if span.first.size), default=1.0)
    is_logarithmic = scale == "logarithmic if wide" and 0 < low < high / _WIDE
    y = value_axis(min(low, 0) if scale == "from zero" else low, high, BOTTOM, TOP, is_logarithmic)
    ends = [int(curve.series.steps[end]) for curve in curves for end in (0, -1)]
    x = step_axis(min(ends), max(ends), LEFT, RIGHT)
    return Chart(title, x, y, [_line(*pair, x, y) for pair in zip(curves, spans, strict=True)])


def _spans(series: Series, count: int) -> _Spans:
    steps = series.steps
    values = np.where(np.abs(series.values) < _SMALLEST, 0, series.values.clip(-_LARGEST, _LARGEST))
    if steps.size <= count:
        return _Spans(steps, steps, values, values, values, steps)
    starts = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], count, endpoint=False)))
    ends = np.append(starts[1:], steps.size)
    peaks = [start + values[start:end].argmax() for start, end in zip(starts, ends, strict=True)]
    mean = np.add.reduceat(values, starts) / (ends - starts)
    return _Spans(
        steps[starts], steps[ends - 1], mean, np.minimum.reduceat(values, starts), values[peaks], steps[peaks]
    )


def _line(curve: Curve, spans: _Spans, x: Axis, y: Axis) -> Line:
    across = x.at((spans.first + spans.last) / 2)
    mean = _points(across, y.at(spans.mean))
    outline = [*_points(across, y.at(spans.highest)), *reversed(_points(across, y.at(spans.lowest)))]
    resumed = [e.step for e in restarts(curve.run.events) if e.step is not None and x.low - 1 <= e.step <= x.high]
    readings = []
    for n in range(across.size):
        reading = [round(float(across[n]), 1), int(spans.first[n]), int(spans.last[n]), _short(spans.mean[n])]
        extremes = [_short(spans.lowest[n]), _short(spans.highest[n]), int(spans.highest_at[n])]
        readings.append(reading + extremes * int(spans.first[n] < spans.last[n]))
    return Line(
        curve,
        mean=f"M{' '.join(mean)}" if mean else "",
        band=f"M{' '.join(outline)}Z" if (spans.first < spans.last).any() else "",
        dots="".join(f"M{point}h0" for point in mean if len(mean) <= _MOST_DOTS),
        gaps=_rules(x, curve.series.steps[~np.isfinite(curve.series.values)], 8),
        restarts="" if curve.label else _rules(x, np.array(resumed, np.int64), BOTTOM - TOP),
        readings=readings,
    )


def _points(across: Values, down: Values) -> list[str]:
    return [f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True)]


def _rules(x: Axis, steps: Steps, length: int) -> str:
    return "".join(f"M{place:.0f},{TOP}v{length}" for place in np.unique(x.at(steps).round()))


def _short(value: float) -> float:
    return float(f"{value:.5g}")
