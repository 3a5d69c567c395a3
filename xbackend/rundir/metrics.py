"""Each update's figures: metrics.jsonl, and the points that trackers get."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

Metrics = dict[str, float | None]
Recorder = Callable[[Metrics], None]


@contextlib.contextmanager
def json_lines(path: Path) -> Iterator[Recorder]:
    with path.open("a", encoding="utf-8") as file:

        def record(metrics: Metrics) -> None:
            # JSON has no NaN.
            finite = {key: value if math.isfinite(value or 0) else None for key, value in metrics.items()}
            print(json.dumps(finite), file=file, flush=True)

        yield record


def points(metrics: Metrics) -> list[Metrics]:
    """For a tracker: without nulls, and with what was measured before the first update at step 0."""
    figures = {key: value for key, value in metrics.items() if value is not None}
    initial: Metrics = {key.removeprefix("initial_"): x for key, x in figures.items() if key.startswith("initial_")}
    own: Metrics = {key: value for key, value in figures.items() if not key.startswith("initial_")}
    return [{"step": 0} | initial, own] if initial else [own]


def points_before(path: Path, step: int) -> Iterator[Metrics]:
    """What the metrics file has of the updates before `step`."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                metrics = json.loads(line)
                if metrics["step"] >= step:
                    return
            except (ValueError, KeyError, TypeError):
                continue  # A crash has torn it.
            yield from points(metrics)
