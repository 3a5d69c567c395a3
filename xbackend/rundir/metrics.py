"""Write and truncate `metrics.jsonl`, which has one line of JSON for each optimizer update."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

#: One update's metrics by name, with the update's number under "step". None stands for a missing or non-finite value.
Metrics = dict[str, float | None]
#: A function that is given each update's metrics, to store or to show them.
Recorder = Callable[[Metrics], None]


@contextlib.contextmanager
def open_metrics_file(path: Path) -> Iterator[Recorder]:
    """Yield a recorder that appends each update's metrics to `path` as a line of JSON, and flushes it."""
    with path.open("a", encoding="utf-8") as file:

        def record(metrics: Metrics) -> None:
            print(json.dumps(with_none_for_non_finite(metrics)), file=file, flush=True)

        yield record


def with_none_for_non_finite(metrics: Metrics) -> Metrics:
    """Replace NaN and the infinities, which JSON cannot hold, by None."""
    return {name: _finite_or_none(value) for name, value in metrics.items()}


def _finite_or_none(value: float | None) -> float | None:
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
