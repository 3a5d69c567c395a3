"""Read a run's metrics log as curves: for each metric, its values by step."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xbackend.errors import InputError
from xbackend.rundir.folder import RunFolder
from xbackend.verify.metrics_log import COMPARED_METRICS, Column, MetricsLog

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
