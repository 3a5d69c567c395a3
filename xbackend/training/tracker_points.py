"""Convert the metrics of updates into points for an experiment tracker, such as TensorBoard or W&B.

A point is a dict of the values to log at one step, with that step's number under "step".
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from xbackend.rundir.metrics import Metrics

#: The prefix of metrics that were measured before the first update, and are reported together with it.
_INITIAL = "initial_"


def to_tracker_points(metrics: Metrics) -> list[Metrics]:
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
                continue  # A crash left this line incomplete.
            yield from to_tracker_points(metrics)
