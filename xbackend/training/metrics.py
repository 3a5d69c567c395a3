"""Writing each update's figures to metrics.jsonl."""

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
