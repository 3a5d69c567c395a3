"""Selects the metrics that the report draws, with each chart's title, scale and unit.

`run.curves[metric]` is a `Series` of steps and values, which is empty if the run did not log that metric.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xbackend.report.charts import Chart, Curve, Scale, draw_chart
from xbackend.report.runs import ReportedRun
from xbackend.verify.curves import Series, align_series

_GIB = 2**30
_PERCENT = 0.01


@dataclass(frozen=True)
class _ChartStyle:
    title: str
    scale: Scale
    #: The metric's values are divided by this before they are drawn.
    unit: float = 1


_STYLE_BY_METRIC = {
    "loss": _ChartStyle("Loss", Scale.LOGARITHMIC_IF_WIDE),
    "eval_loss": _ChartStyle("Validation loss, and test loss as a square", Scale.LOGARITHMIC_IF_WIDE),
    "balance_loss": _ChartStyle("Balancing loss of the experts", Scale.LOGARITHMIC_IF_WIDE),
    "grad_norm": _ChartStyle("Gradient norm", Scale.LOGARITHMIC_IF_WIDE),
    "lr": _ChartStyle("Learning rate", Scale.LINEAR_FROM_ZERO),
    "tokens_per_second": _ChartStyle("Throughput, tokens per second", Scale.LINEAR_FROM_ZERO),
    "samples_per_second": _ChartStyle("Throughput, samples per second", Scale.LINEAR_FROM_ZERO),
    "peak_memory_bytes": _ChartStyle("Peak memory, GiB", Scale.LINEAR_FROM_ZERO, unit=_GIB),
    "mfu": _ChartStyle("MFU, %", Scale.LINEAR_FROM_ZERO, unit=_PERCENT),
    "loss_scale": _ChartStyle("Loss scale", Scale.LOGARITHMIC_IF_WIDE),
}
_COMPARED_METRICS = ("loss", "grad_norm")


def draw_metric_charts(runs: Sequence[ReportedRun]) -> list[Chart]:
    """Draw a chart of each metric that any of the runs has logged, with a line for each run."""
    charts = []
    for metric, style in _STYLE_BY_METRIC.items():
        curves = []
        for run in runs:
            curves += _collect_curves(run, metric, style.unit)
        chart = draw_chart(style.title, curves, style.scale)
        if chart is not None:
            charts.append(chart)
    return charts


def draw_difference_charts(runs: Sequence[ReportedRun]) -> list[Chart]:
    """Draw each later run's loss and gradient norm minus those of the first run, at the steps that both have."""
    baseline = runs[0]
    charts = []
    for metric in _COMPARED_METRICS:
        curves = []
        for run in runs[1:]:
            steps, baseline_values, values = align_series(baseline.curves[metric], run.curves[metric])
            curves.append(Curve(run, Series(steps, values - baseline_values)))

        title = f"{_STYLE_BY_METRIC[metric].title}, minus that of {baseline.name}"
        chart = draw_chart(title, curves, Scale.LINEAR)
        if chart is not None:
            charts.append(chart)
    return charts


def _collect_curves(run: ReportedRun, metric: str, unit: float) -> list[Curve]:
    """Return the run's curves for a metric's chart. The validation loss's chart also has the test loss."""
    logged = run.curves[metric]
    series = Series(logged.steps, logged.values / unit)
    if metric != "eval_loss":
        return [Curve(run, series)]

    # The validation loss from before the first update is logged under another name, and is drawn at step 0.
    initial_losses = run.curves["initial_eval_loss"].values
    if initial_losses.size:
        series = Series(np.insert(series.steps, 0, 0), np.insert(series.values, 0, initial_losses[0]))
    return [Curve(run, run.curves["test_loss"], label="test"), Curve(run, series)]
