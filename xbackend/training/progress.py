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

from xbackend.messages import Forgiving
from xbackend.rundir.metrics import Metrics, Recorder

_RECENT_UPDATES = 20
#: A job may state more epochs than it will ever make, and timedelta overflows at a billion days.
_MOST_SECONDS_LEFT = timedelta.max.days * 86400
_HELD_OUT = {
    "initial_eval_loss": "validation loss before training",
    "eval_loss": "validation loss",
    "test_loss": "test loss",
}


@contextlib.contextmanager
def progress(steps: int, log_every: int) -> Iterator[Recorder]:
    console = Console(file=cast(TextIO, Forgiving(sys.stderr)), highlight=False, markup=False)
    is_live = sys.stderr.isatty() and not console.is_dumb_terminal
    recent: deque[float] = deque(maxlen=_RECENT_UPDATES)
    with Live(console=console, auto_refresh=False) if is_live else contextlib.nullcontext() as live:

        def show(metrics: Metrics) -> None:
            step = int(metrics["step"] or 0)
            recent.append(metrics["step_seconds"] or 0.0)
            left = timedelta(seconds=min(round(statistics.median(recent) * (steps - step)), _MOST_SECONDS_LEFT))
            line = f"step {step}/{steps}  {_figures(metrics)}  {left} left"
            if live:
                live.update(Group(ProgressBar(steps, step), Text(""), Text(line)), refresh=True)
            elif step % log_every == 0 or step == steps or len(recent) == 1:
                console.out(line)
            for key, label in _HELD_OUT.items():
                if key in metrics:
                    parts = [f"  {k[len(key) + 1 :]} {x:.4f}" for k, x in metrics.items() if k.startswith(f"{key}_")]
                    console.out(f"step {step}/{steps}  {label} {metrics[key]:.4f}{''.join(parts)}")

        yield show


def _figures(metrics: Metrics) -> str:
    norm = metrics["grad_norm"]
    gradient = f"skipped: overflow at loss scale {metrics['loss_scale']:g}" if norm is None else f"grad {norm:.3f}"
    return (
        f"loss {metrics['loss']:.4f}  {gradient}  lr {metrics['lr']:.2e}  "
        f"{metrics['tokens_per_second']:,.0f} tokens/s  MFU {metrics['mfu']:.1%}  "
        f"{(metrics['peak_memory_bytes'] or 0) / 2**30:.2f} GiB"
    )
