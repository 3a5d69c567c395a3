"""Read the curves of a run's metrics, and compare them with another run's, update by update, for `xb compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xbackend.errors import InputError
from xbackend.rundir.folder import RunFolder
from xbackend.verify.metrics_log import COMPARED_METRICS, Column, MetricsLog
from xbackend.verify.verdict import Verdict

#: Relative tolerances for the losses. Rounding differences grow over a run, so these are wider than `xb verify`'s.
_FP32_TOLERANCE = 1e-3
_DEFAULT_TOLERANCE = 0.02
#: Gradient norms have spikes, whose heights differ between equivalent runs. So only their mean error is checked,
#: against this multiple of the losses' tolerance.
_GRAD_NORM_FACTOR = 5

Steps = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """The values of one metric, at ascending steps. A value that was logged as null is NaN."""

    steps: Steps
    values: Values

    def finite(self) -> "Series":
        """Return the series without its NaNs and infinities."""
        is_finite = np.isfinite(self.values)
        return Series(self.steps[is_finite], self.values[is_finite])


@dataclass(frozen=True)
class Curves:
    """All the metrics of one run."""

    #: The path that the user gave for the run.
    name: str
    #: The series of each metric, by its key in the log.
    series_by_metric: dict[str, Series]
    #: The steps at which a loss or the gradient norm was ever logged as not finite, in ascending order.
    nonfinite_steps: list[int]
    #: fp32, tf32, bf16 or fp16, or None for a log that has no job beside it.
    number_format: str | None
    #: The numbers of the lines that `read_curves(forgiving=True)` skipped as damaged.
    damaged_lines: list[int]

    def __getitem__(self, metric: str) -> Series:
        """Return the series of `metric`, which is empty if the run never logged it."""
        if metric in self.series_by_metric:
            return self.series_by_metric[metric]
        return Series(steps=np.empty(0, np.int64), values=np.empty(0))

    @property
    def steps(self) -> Steps:
        """Every step that the log has a line for."""
        return self["step"].steps


class AlignedSeries(NamedTuple):
    """The values of two series at the same steps."""

    steps: Steps
    first_values: Values
    second_values: Values


def read_curves(path: Path, *, forgiving: bool = False) -> Curves:
    """Read the metrics of a run, given its folder or its metrics file.

    A damaged line raises InputError. With `forgiving` it is skipped, unless the file has no valid line at all.
    """
    file = RunFolder(path).metrics if path.is_dir() else path
    log = MetricsLog(forgiving=forgiving)
    try:
        log.read(file)
    except OSError as error:
        advice = "Name a run's folder, its metrics.jsonl or a recorded trace."
        raise InputError(f"{file}: {error.strerror}. {advice}") from None

    may_skip_damage = forgiving and log.has_rows
    if log.damaged_lines and not may_skip_damage:
        raise InputError(f"{file}:{log.damaged_lines[0]}: {log.first_problem}.")

    series_by_metric = {}
    nonfinite_steps: set[int] = set()
    for metric, column in log.columns():
        series_by_metric[metric] = _keep_last_value_per_step(column)
        if metric == "grad_norm":
            nonfinite_steps.update(_find_nonfinite_steps(column, ignored_lines=log.skipped_update_lines))
        elif metric in COMPARED_METRICS:
            nonfinite_steps.update(_find_nonfinite_steps(column, ignored_lines=[]))

    return Curves(
        name=str(path),
        series_by_metric=series_by_metric,
        nonfinite_steps=sorted(nonfinite_steps),
        number_format=_read_number_format(RunFolder(file.parent)),
        damaged_lines=log.damaged_lines,
    )


def _keep_last_value_per_step(column: Column) -> Series:
    """Sort a metric's values by step. Where a resumed run has logged a step again, the later line counts."""
    by_step_then_line = np.lexsort((column.line_numbers, column.steps))
    sorted_steps = column.steps[by_step_then_line]
    is_last_of_its_step = np.append(np.diff(sorted_steps) != 0, True)

    kept = by_step_then_line[is_last_of_its_step]
    return Series(steps=column.steps[kept].astype(np.int64), values=column.values[kept])


def _find_nonfinite_steps(column: Column, ignored_lines: list[int]) -> list[int]:
    """Return the steps of the column's NaNs and infinities, other than those on `ignored_lines`."""
    is_ignored = np.isin(column.line_numbers, ignored_lines)
    is_fault = ~np.isfinite(column.values) & ~is_ignored
    return [int(step) for step in column.steps[is_fault]]


def _read_number_format(folder: RunFolder) -> str | None:
    """Return the number format that a run's resolved job names, or None if the file is missing or malformed."""
    try:
        tables = folder.read_job()
        precision = str(tables["train"]["precision"])
        if precision == "fp32" and tables.get("backend", {}).get("tf32"):
            return "tf32"
    except (OSError, InputError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return precision


def align_series(first: Series, second: Series) -> AlignedSeries:
    """Return the values of two series at the steps where both are finite."""
    first = first.finite()
    second = second.finite()
    steps, first_indices, second_indices = np.intersect1d(
        first.steps, second.steps, assume_unique=True, return_indices=True
    )
    return AlignedSeries(steps, first.values[first_indices], second.values[second_indices])


def compare_curves(first: Curves, second: Curves, tolerance: float | None) -> Verdict:
    """Compare the losses and gradient norms of `second` with those of `first`, at the steps that both have.

    `tolerance` is the largest relative error of a loss. If it is None, the runs' precision decides it.
    """
    if tolerance:
        basis = "as given"
    else:
        number_formats = {run.number_format or "an unknown precision" for run in (first, second)}
        basis = "for " + " and ".join(sorted(number_formats))
        tolerance = _FP32_TOLERANCE if number_formats == {"fp32"} else _DEFAULT_TOLERANCE

    lines = [
        f"A: {first.name}, {_describe_steps(first)}",
        f"B: {second.name}, {_describe_steps(second)}",
        f"Tolerances {basis}: |B - A| / |A| at most {tolerance:.3g} for the loss of every update, and "
        f"{_GRAD_NORM_FACTOR * tolerance:.3g} on average for the gradient norm",
        "",
    ]

    common_steps = np.intersect1d(first.steps, second.steps, assume_unique=True)
    failure = _explain_why_not_comparable(first, second, common_steps)
    if failure is None:
        for metric in COMPARED_METRICS:
            errors = _compute_relative_errors(first[metric], second[metric])
            if errors.steps.size == 0:
                continue
            lines.append(_describe_errors(metric, errors))
            if failure is None:
                failure = _describe_tolerance_failure(metric, errors, tolerance)
        lines += ["The gradients of single layers were not compared: `xb verify` does that.", ""]

    if failure is not None:
        return Verdict(passed=False, lines=[*lines, f"FAIL: {failure}."])

    conclusion = "PASS: the curves agree"
    steps_in_either = first.steps.size + second.steps.size - common_steps.size
    if common_steps.size < steps_in_either:
        conclusion += f", but they have only {common_steps.size} of {steps_in_either} updates in common"
    return Verdict(passed=True, lines=[*lines, f"{conclusion}."])


def _explain_why_not_comparable(first: Curves, second: Curves, common_steps: Steps) -> str | None:
    """Return why a comparison would be meaningless, such as a NaN loss, or None if the runs can be compared."""
    for run in (first, second):
        if run.steps.size == 0:
            return f"{run.name} has no updates"

    for run in (first, second):
        if run.nonfinite_steps:
            return f"{run.name} is not finite at update {run.nonfinite_steps[0]}"

        grad_norms = run["grad_norm"]
        skipped_steps = grad_norms.steps[np.isnan(grad_norms.values)]
        if common_steps.size > 0 and np.isin(common_steps, skipped_steps).all():
            return f"{run.name} skipped every update that the runs have in common"

    losses = align_series(first["loss"], second["loss"])
    if losses.steps.size == 0:
        return "the runs have no update with a loss in common"
    return None


def _compute_relative_errors(first: Series, second: Series) -> Series:
    """Return |second - first| / |first| where both are finite. The error is infinite where only `first` is zero."""
    aligned = align_series(first, second)
    with np.errstate(all="ignore"):
        errors = np.abs(aligned.second_values - aligned.first_values) / np.abs(aligned.first_values)

    # Two zeros would otherwise give NaN.
    errors[aligned.first_values == aligned.second_values] = 0.0
    return Series(aligned.steps, errors)


def _describe_errors(metric: str, errors: Series) -> str:
    """Return the report's line for one metric: its mean error, and its largest error with the step."""
    worst = errors.values.argmax()
    return (
        f"{COMPARED_METRICS[metric]}, {errors.steps.size} in common: off by {errors.values.mean():.1e} on average, "
        f"{errors.values[worst]:.1e} at update {errors.steps[worst]}"
    )


def _describe_tolerance_failure(metric: str, errors: Series, tolerance: float) -> str | None:
    """Say how a metric's errors exceed the tolerance, or return None if they do not."""
    if metric == "grad_norm":
        mean_error = float(errors.values.mean())
        if mean_error > _GRAD_NORM_FACTOR * tolerance:
            return f"the gradient norms are {mean_error:.2%} apart"
        return None

    over_tolerance = np.flatnonzero(errors.values > tolerance)
    if over_tolerance.size == 0:
        return None
    earliest = over_tolerance[0]
    label = COMPARED_METRICS[metric]
    return f"the {label} departs at update {errors.steps[earliest]}, by {errors.values[earliest]:.2%}"


def _describe_steps(run: Curves) -> str:
    if run.steps.size == 0:
        return "no updates"
    return f"updates {run.steps[0]} to {run.steps[-1]}"
