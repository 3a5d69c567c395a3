"""`xb compare`: holding one run's metrics to another's, update by update."""

import json
import math
import statistics
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.training.folder import RunFolder
from xbackend.verify.verdict import Verdict, relative

#: Rounding differences grow over a run, so these are wider than those for a few updates.
_FP32_TOLERANCE, _TOLERANCE = 1e-3, 0.02
#: Gradient norms have spikes, which two runs do not meet at the same height. Their mean is held, to this multiple.
_NORM_FACTOR = 5
_LOSSES = {"loss": "loss", "eval_loss": "validation loss", "test_loss": "test loss"}


@dataclass(frozen=True)
class Curves:
    name: str
    by_step: dict[int, dict[str, Any]]
    #: Every update that was ever logged as not finite.
    not_finite: list[int]
    #: None for a log that has no job beside it.
    arithmetic: str | None


def read_curves(path: Path) -> Curves:
    """From a run's folder or its metrics file."""
    file = RunFolder(path).metrics if path.is_dir() else path
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(f"{file}: {cause}. Name a run's folder, its metrics.jsonl or a recorded trace.") from None
    by_step: dict[int, dict[str, Any]] = {}
    not_finite = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            if number == len(lines) and by_step:
                break  # A run that is still going, or was killed, has not finished its last line.
            record = None
        if not isinstance(record, dict) or type(record.get("step")) is not int:
            raise InputError(f'{file}:{number}: expected an object like {{"step": 1, "loss": 2.5}}.')
        for key in (*_LOSSES, "grad_norm"):
            if not isinstance(record.get(key), int | float | None):
                raise InputError(f"{file}:{number}: {key} is {record[key]!r}, but must be a number.")
        if not all(map(math.isfinite, _figures(record))):
            not_finite.append(record["step"])
        by_step[record["step"]] = by_step.get(record["step"], {}) | record
    return Curves(str(path), by_step, not_finite, _arithmetic(RunFolder(file.parent).job))


def _arithmetic(job: Path) -> str | None:
    try:
        tables = tomllib.loads(job.read_text(encoding="utf-8"))
        precision = str(tables["train"]["precision"])
    except (OSError, ValueError, KeyError):
        return None
    return "tf32" if precision == "fp32" and tables.get("backend", {}).get("tf32") else precision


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
    steps = sorted(first.by_step.keys() & second.by_step.keys())
    failures = [f"{run.name} has no updates" for run in (first, second) if not run.by_step]
    for run in (first, second):
        failures += [f"{run.name} is not finite at update {step}" for step in run.not_finite]
        if {run.by_step[step].get("grad_norm", 0) for step in steps} == {None}:
            failures.append(f"{run.name} skipped every update that the runs have in common")
    if not failures and not _offs(first, second, steps, "loss"):
        failures.append("the runs have no update with a loss in common")
    if not failures:
        for key, label in (_LOSSES | {"grad_norm": "gradient norm"}).items():
            if not (offs := _offs(first, second, steps, key)):
                continue
            worst, mean = max(offs, key=offs.__getitem__), statistics.fmean(offs.values())
            lines.append(
                f"{label}, {len(offs)} in common: off by {mean:.1e} on average, {offs[worst]:.1e} at update {worst}"
            )
            if key == "grad_norm":
                failures += [f"the gradient norms are {mean:.2%} apart"] * (mean > _NORM_FACTOR * tolerance)
            else:
                failures += [
                    f"the {label} departs at update {s}, by {off:.2%}" for s, off in offs.items() if off > tolerance
                ]
        lines += ["The gradients of single layers were not compared: `xb verify` does that.", ""]
    every = len(first.by_step.keys() | second.by_step.keys())
    extent = f", but they have only {len(steps)} of {every} updates in common" * (len(steps) < every)
    return Verdict(not failures, [*lines, f"FAIL: {failures[0]}." if failures else f"PASS: the curves agree{extent}."])


def _figures(record: dict[str, Any]) -> list[float]:
    """A null loss was not finite. A null gradient norm is an fp16 update that was skipped."""
    losses = [math.nan if record[key] is None else record[key] for key in _LOSSES if key in record]
    return [*losses, record.get("grad_norm") or 0.0]


def _offs(first: Curves, second: Curves, steps: list[int], key: str) -> dict[int, float]:
    pairs = {step: (first.by_step[step].get(key), second.by_step[step].get(key)) for step in steps}
    return {step: relative(b, a) for step, (a, b) in pairs.items() if a is not None and b is not None}


def _span(run: Curves) -> str:
    return f"updates {min(run.by_step)} to {max(run.by_step)}" if run.by_step else "no updates"
