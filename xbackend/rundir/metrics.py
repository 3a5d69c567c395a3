"""Write and read `metrics.jsonl`, which has one line of JSON for each optimizer update.

This module also converts an update's metrics into points for an experiment tracker, such as TensorBoard or W&B.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

#: One update's metrics by name, with the update's number under "step". None stands for a missing or non-finite value.
Metrics = dict[str, float | None]
#: A function that is given each update's metrics, to store or to show them.
Recorder = Callable[[Metrics], None]

#: The prefix of metrics that were measured before the first update, and are reported together with it.
_INITIAL = "initial_"


@contextlib.contextmanager
def json_lines(path: Path) -> Iterator[Recorder]:
    """Yield a recorder that appends each update's metrics to `path` as a line of JSON, and flushes it."""
    with path.open("a", encoding="utf-8") as file:

        def record(metrics: Metrics) -> None:
            line = {name: _finite_or_none(value) for name, value in metrics.items()}
            print(json.dumps(line), file=file, flush=True)

        yield record


def _finite_or_none(value: float | None) -> float | None:
    """Replace NaN and the infinities, which JSON cannot hold, by None."""
    if value is None or not math.isfinite(value):
        return None
    return value


def truncate_metrics(path: Path, *, last_step: int) -> None:
    """Cut the metrics file at the first update after `last_step`, or at a last line that a crash left unfinished."""
    with path.open("r+b") as file:
        kept_bytes = 0
        for line in file:
            if not _survives_resume(line, last_step):
                break
            kept_bytes += len(line)
        file.truncate(kept_bytes)


def _survives_resume(line: bytes, last_step: int) -> bool:
    """Return whether a line stays in the metrics file when the run resumes after `last_step`."""
    if not line.endswith(b"\n"):
        return False
    try:
        return bool(json.loads(line)["step"] <= last_step)
    except (ValueError, KeyError, TypeError):
        return True  # Cutting at a damaged line would lose the intact lines after it.


def tracker_points(metrics: Metrics) -> list[Metrics]:
    """Convert an update's metrics into one or two tracker points, without the values that are None.

    Metrics that were measured before the first update get a point of their own at step 0. For example, `{"step": 1,
    "loss": 2.0, "initial_x": 3.0}` gives `[{"step": 0, "x": 3.0}, {"step": 1, "loss": 2.0}]`.
    """
    initial_metrics: Metrics = {}
    point: Metrics = {}
    for name, value in metrics.items():
        if value is None:
            continue
        if name.startswith(_INITIAL):
            initial_metrics[name.removeprefix(_INITIAL)] = value
        else:
            point[name] = value

    if initial_metrics:
        return [{"step": 0, **initial_metrics}, point]
    return [point]


def read_tracker_points(path: Path, *, before_step: int) -> Iterator[Metrics]:
    """Yield the tracker points of the updates before `before_step`, from a metrics file that may not exist."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                metrics = json.loads(line)
                if metrics["step"] >= before_step:
                    return
            except (ValueError, KeyError, TypeError):
                continue  # A crash has torn this line.
            yield from tracker_points(metrics)
