"""Showing a run's progress: a live display on a terminal, and plain lines anywhere else."""

import contextlib
import statistics
import sys
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from xbackend.messages import FailSafeStream
from xbackend.rundir.metrics import Metrics, Recorder

#: The time that is left is estimated from the median duration of this many updates.
_RECENT_UPDATES = 20
#: A job may state more epochs than it will ever make, and timedelta overflows at a billion days.
_MAX_SECONDS_LEFT = timedelta.max.days * 24 * 60 * 60
_GIB = 2**30
#: The metrics that hold a loss on held-out data, and their labels.
_HELD_OUT_LOSSES = {
    "initial_eval_loss": "validation loss before training",
    "eval_loss": "validation loss",
    "test_loss": "test loss",
}


@contextlib.contextmanager
def open_progress_display(steps: int, log_every: int) -> Iterator[Recorder]:
    """Yield a function that shows an update's metrics on standard error, for a run of `steps` updates.

    A terminal is redrawn at every update. A log gets a line for the first, the last and every `log_every`-th update.
    """
    stream = cast(TextIO, FailSafeStream(sys.stderr))  # A closed pipe must not end the run.
    console = Console(file=stream, highlight=False, markup=False)

    with contextlib.ExitStack() as stack:
        live = None
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            live = stack.enter_context(Live(console=console, auto_refresh=False))
        yield _ProgressDisplay(console, live, steps=steps, log_every=log_every).show


class _ProgressDisplay:
    """Shows each update in the `live` display if there is one, and otherwise as lines on the console."""

    def __init__(self, console: Console, live: Live | None, *, steps: int, log_every: int) -> None:
        self._console = console
        self._live = live
        self._steps = steps
        self._log_every = log_every
        self._recent_seconds: deque[float] = deque(maxlen=_RECENT_UPDATES)

    def show(self, metrics: Metrics) -> None:
        """Show an update's metrics, and on lines of their own any losses on held-out data."""
        step = int(metrics["step"] or 0)
        is_first_update = not self._recent_seconds
        self._recent_seconds.append(metrics["step_seconds"] or 0.0)

        position = f"step {step}/{self._steps}"
        line = f"{position}  {_format_update(metrics)}  {self._estimate_time_left(step)} left"
        if self._live:
            display = Group(ProgressBar(self._steps, step), Text(""), Text(line))
            self._live.update(display, refresh=True)
        elif is_first_update or step % self._log_every == 0 or step == self._steps:
            self._console.out(line)

        for name, label in _HELD_OUT_LOSSES.items():
            if name in metrics:
                self._console.out(f"{position}  {label} {_format_held_out_loss(metrics, name)}")

    def _estimate_time_left(self, step: int) -> timedelta:
        seconds = round(statistics.median(self._recent_seconds) * (self._steps - step))
        return timedelta(seconds=min(seconds, _MAX_SECONDS_LEFT))


def _format_update(metrics: Metrics) -> str:
    """Return an update's loss, gradient norm, learning rate, speed and memory as one line."""
    if metrics["grad_norm"] is None:
        gradient = f"skipped: overflow at loss scale {metrics['loss_scale']:g}"
    else:
        gradient = f"grad {metrics['grad_norm']:.3f}"

    peak_gib = (metrics["peak_memory_bytes"] or 0) / _GIB
    columns = [
        f"loss {metrics['loss']:.4f}",
        gradient,
        f"lr {metrics['lr']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"MFU {metrics['mfu']:.1%}",
        f"{peak_gib:.2f} GiB",
    ]
    return "  ".join(columns)


def _format_held_out_loss(metrics: Metrics, name: str) -> str:
    """Return the loss `name`, followed by its parts, which are the metrics that are called `NAME_PART`."""
    prefix = f"{name}_"
    columns = [f"{metrics[name]:.4f}"]
    for key, value in metrics.items():
        if key.startswith(prefix):
            columns.append(f"{key.removeprefix(prefix)} {value:.4f}")
    return "  ".join(columns)
