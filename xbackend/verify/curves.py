"""`xb compare`: holding one run's metrics to another's, update by update."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from xbackend.errors import InputError
from xbackend.files.documents import parse_toml, read_document
from xbackend.files.text import decode, undecodable
from xbackend.rundir.folder import RunFolder
from xbackend.verify.verdict import Verdict

#: Rounding differences grow over a run, so these are wider than those for a few updates.
_FP32_TOLERANCE, _TOLERANCE = 1e-3, 0.02
#: Gradient norms have spikes, which two runs do not meet at the same height. Their mean is held, to this multiple.
_NORM_FACTOR = 5
_LOSSES = {"loss": "loss", "eval_loss": "validation loss", "test_loss": "test loss"}
_HELD = _LOSSES | {"grad_norm": "gradient norm"}
#: A float holds every step below it.
_STEP_LIMIT = 2**53

Steps = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """One figure, at ascending steps. A null is NaN."""

    steps: Steps
    values: Values

    def finite(self) -> "Series":
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])


@dataclass(frozen=True)
class Curves:
    name: str
    #: Of a figure that was logged twice for an update, the later.
    figures: dict[str, Series]
    #: Every update that was ever logged as not finite.
    not_finite: list[int]
    #: None for a log that has no job beside it.
    arithmetic: str | None
    #: The lines that a forgiving read passed over.
    damaged: list[int]

    def __getitem__(self, key: str) -> Series:
        return self.figures.get(key) or Series(np.empty(0, np.int64), np.empty(0))

    @property
    def steps(self) -> Steps:
        return self["step"].steps


def read_curves(path: Path, forgiving: bool = False) -> Curves:
    """From a run's folder or its metrics file. `forgiving` passes over bad lines, unless there are no others."""
    file = RunFolder(path).metrics if path.is_dir() else path
    log = _Log()
    try:
        with file.open("rb") as lines:
            log.read(_decoded(lines, file, forgiving), forgiving)
    except OSError as error:
        advice = "Name a run's folder, its metrics.jsonl or a recorded trace."
        raise InputError(f"{file}: {error.strerror}. {advice}") from None
    if log.damaged and not (forgiving and log.rows):
        raise InputError(f"{file}:{log.damaged[0]}: {log.first_fault}.")
    figures, not_finite = log.columns()
    return Curves(str(path), figures, not_finite, _arithmetic(RunFolder(file.parent).job), log.damaged)


def _decoded(lines: Iterable[bytes], file: Path, forgiving: bool) -> Iterator[str]:
    """Line by line, since a crash can leave garbage in one. A forgiving read gets a damaged line in its place."""
    for number, line in enumerate(lines, 1):
        try:
            yield decode(line, file)
        except InputError:
            if not forgiving:
                raise undecodable(f"{file}:{number}", "utf-8", has_key=False) from None
            yield "null\n"


class _Log:
    """Holds a million lines as flat arrays, one for each set of keys. A row is a line's values, then its number."""

    def __init__(self) -> None:
        self.rows: defaultdict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
        self.damaged: list[int] = []
        self.first_fault = ""
        #: The lines whose gradient norm is null: a skipped update, and no fault.
        self._skips: list[int] = []

    def read(self, lines: Iterable[str], forgiving: bool) -> None:
        for number, line in enumerate(lines, 1):
            try:
                record = from_json(line)
            except ValueError:
                # A run that is still going, or was killed, has not finished its last line.
                if not line.strip() or (not line.endswith("\n") and (self.rows or (forgiving and line[0] == "{"))):
                    continue
                record = None
            if fault := self._add(record, number):
                self.first_fault = self.first_fault or fault
                self.damaged.append(number)
                if not forgiving:
                    return

    def _add(self, record: Any, number: int) -> str | None:
        if not isinstance(record, dict) or type(record.get("step")) is not int or abs(record["step"]) >= _STEP_LIMIT:
            return 'expected an object like {"step": 1, "loss": 2.5}'
        try:
            row = array("d", [*record.values(), number])
        except (TypeError, OverflowError):
            numbers = {key: _number(value) for key, value in record.items()}
            if wrong := next((key for key in _HELD if numbers.get(key, 0) is None), None):
                return f"{wrong} is {record[wrong]!r}, but must be a number"
            if record.get("grad_norm", 0) is None:
                self._skips.append(number)
            record = {key: value for key, value in numbers.items() if value is not None}
            row = array("d", [*record.values(), number])
        self.rows[tuple(record)].extend(row)
        return None

    def columns(self) -> tuple[dict[str, Series], list[int]]:
        parts: defaultdict[str, list[tuple[Values, Values, Values]]] = defaultdict(list)
        for keys, rows in self.rows.items():
            table = np.frombuffer(rows).reshape(-1, len(keys) + 1).T
            for key, column in zip(keys, table, strict=False):
                parts[key].append((table[keys.index("step")], table[-1], column))
        figures, not_finite = {}, set()
        for key, pieces in parts.items():
            steps, lines, values = map(np.concatenate, zip(*pieces, strict=True))
            if key in _HELD:
                is_bad = ~np.isfinite(values) & ~np.isin(lines, self._skips if key == "grad_norm" else [])
                not_finite.update(steps[is_bad].astype(np.int64).tolist())
            order = np.lexsort((lines, steps))
            latest = order[np.append(np.diff(steps[order]) != 0, True)]
            figures[key] = Series(steps[latest].astype(np.int64), values[latest])
        return figures, sorted(not_finite)


def _number(value: object) -> float | None:
    try:
        return math.nan if value is None else float(value) if isinstance(value, int | float) else None
    except OverflowError:
        return math.inf


def _arithmetic(job: Path) -> str | None:
    try:
        tables = parse_toml(read_document(job), job)
        precision = str(tables["train"]["precision"])
        return "tf32" if precision == "fp32" and tables.get("backend", {}).get("tf32") else precision
    except (OSError, InputError, ValueError, KeyError, TypeError, AttributeError):
        return None


def in_common(first: Series, second: Series) -> tuple[Steps, Values, Values]:
    """The steps at which both are finite, and each one's values there."""
    first, second = first.finite(), second.finite()
    steps, ours, theirs = np.intersect1d(first.steps, second.steps, assume_unique=True, return_indices=True)
    return steps, first.values[ours], second.values[theirs]


def compare_curves(first: Curves, second: Curves, tolerance: float | None) -> Verdict:
    kinds = {first.arithmetic, second.arithmetic}
    why = "as given" if tolerance else f"for {' and '.join(sorted(kind or 'an unknown precision' for kind in kinds))}"
    tolerance = tolerance or (_FP32_TOLERANCE if kinds == {"fp32"} else _TOLERANCE)
    lines = [
        f"A: {first.name}, {_span(first)}",
        f"B: {second.name}, {_span(second)}",
        f"Tolerances {why}: |B - A| / |A| at most {tolerance:.3g} for the loss of every update, and "
        f"{_NORM_FACTOR * tolerance:.3g} on average for the gradient norm",
        "",
    ]
    common = np.intersect1d(first.steps, second.steps, assume_unique=True)
    failures = [f"{run.name} has no updates" for run in (first, second) if not run.steps.size]
    for run in (first, second):
        failures += [f"{run.name} is not finite at update {step}" for step in run.not_finite[:1]]
        norms = run["grad_norm"]
        if common.size and np.isin(common, norms.steps[np.isnan(norms.values)]).all():
            failures.append(f"{run.name} skipped every update that the runs have in common")
    if not failures and not _offs(first, second, "loss").steps.size:
        failures.append("the runs have no update with a loss in common")
    if not failures:
        for key, label in _HELD.items():
            offs = _offs(first, second, key)
            if not offs.steps.size:
                continue
            worst, mean = offs.values.argmax(), float(offs.values.mean())
            lines.append(
                f"{label}, {offs.steps.size} in common: off by {mean:.1e} on average, "
                f"{offs.values[worst]:.1e} at update {offs.steps[worst]}"
            )
            if key == "grad_norm":
                failures += [f"the gradient norms are {mean:.2%} apart"] * (mean > _NORM_FACTOR * tolerance)
            else:
                failures += [
                    f"the {label} departs at update {offs.steps[index]}, by {offs.values[index]:.2%}"
                    for index in np.flatnonzero(offs.values > tolerance)[:1]
                ]
        lines += ["The gradients of single layers were not compared: `xb verify` does that.", ""]
    every = first.steps.size + second.steps.size - common.size
    extent = f", but they have only {common.size} of {every} updates in common" * (common.size < every)
    return Verdict(not failures, [*lines, f"FAIL: {failures[0]}." if failures else f"PASS: the curves agree{extent}."])


def _offs(first: Curves, second: Curves, key: str) -> Series:
    """Relative to the first, and infinite where only that one is zero."""
    steps, ours, theirs = in_common(first[key], second[key])
    with np.errstate(all="ignore"):
        return Series(steps, np.where(ours == theirs, 0.0, np.abs(theirs - ours) / np.abs(ours)))


def _span(run: Curves) -> str:
    return f"updates {run.steps[0]} to {run.steps[-1]}" if run.steps.size else "no updates"
