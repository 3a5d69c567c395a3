"""`xb train --profile`: traces a few updates, and summarizes where their time went."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.training.chrome_trace import PHASE_PREFIX, PHASES, Phase, measure_exposed_collectives

_WARMUP_UPDATES = 2
_TRACED_UPDATES = 3
#: The rows of the summary.
_ACTIVITIES = ("compute", "collectives", "data", "optimizer")


class Profiler:
    """Traces a few early updates on one rank. Every rank must have a profiler, since they report together.

    `steps` are the updates that this run will make. Without a `folder` for the traces, the profiler does nothing.
    """

    def __init__(self, backend: Backend, folder: Path | None, steps: range) -> None:
        self._backend = backend
        self._folder = folder
        self._traced_steps = _choose_steps_to_trace(steps)
        self._open_trace = contextlib.ExitStack()
        self._is_in_traced_update = False
        self._phase_seconds = dict.fromkeys(PHASES, 0.0)

    @contextlib.contextmanager
    def update(self, step: int) -> Iterator[None]:
        """Wrap one update. The trace starts before the first traced update, and is reported after the last."""
        if self._folder is None or step not in self._traced_steps:
            yield
            return

        first_step = self._traced_steps[0]
        rank_folder = self._folder / f"step-{first_step:08}" / f"rank{self._backend.rank}"
        if step == first_step:
            self._open_trace.enter_context(self._backend.profile(rank_folder))
            # Profilers take uneven times to start, so the ranks wait for each other.
            self._backend.all_reduce(torch.zeros(1, device=self._backend.device))

        self._is_in_traced_update = True
        yield
        self._is_in_traced_update = False

        if step == self._traced_steps[-1]:
            self._open_trace.close()
            self._report(rank_folder)

    @contextlib.contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """Wrap one phase of an update. In a traced update, mark the phase in the trace and add up its time."""
        if not self._is_in_traced_update:
            yield
            return

        started = time.perf_counter()
        with torch.profiler.record_function(PHASE_PREFIX + name):
            yield
            self._backend.synchronize()
        self._phase_seconds[name] += time.perf_counter() - started

    def _report(self, rank_folder: Path) -> None:
        """Gather every rank's times. Rank 0 prints the summary, and writes it beside the traces."""
        traces = sorted(rank_folder.glob("*.pt.trace.json"))
        waiting_seconds: dict[str, float] = {}
        if traces:
            trace = json.loads(traces[-1].read_bytes())
            waiting_seconds = measure_exposed_collectives(trace["traceEvents"])

        seconds_by_rank = self._gather_seconds(waiting_seconds)
        if self._backend.rank != 0:
            return

        summary = _format_summary(seconds_by_rank, self._traced_steps)
        if not traces:
            summary += "This platform's trace has another format, so collectives are counted with the rest.\n"
        (rank_folder.parent / "summary.txt").write_text(summary)
        print(f"{summary}The traces are in {rank_folder.parent}", flush=True)

    def _gather_seconds(self, waiting_seconds: dict[str, float]) -> Tensor:
        """Return the seconds per update, as (ranks, activities).

        `waiting_seconds` is the time that each phase waited for collectives, which becomes an activity of its own.
        """
        seconds = {"collectives": sum(waiting_seconds.values())}
        for phase in PHASES:
            seconds[phase] = self._phase_seconds[phase] - waiting_seconds.get(phase, 0)
        local_row = torch.tensor([seconds[activity] for activity in _ACTIVITIES])

        backend = self._backend
        seconds_by_rank = torch.zeros(backend.world_size, len(_ACTIVITIES))
        seconds_by_rank[backend.rank] = local_row / len(self._traced_steps)
        return backend.all_reduce(backend.to_device(seconds_by_rank)).cpu()


def _choose_steps_to_trace(steps: range) -> range:
    """Choose up to three of the run's `steps` to trace, after up to two untraced warm-up updates.

    For runs of 1, 2, 4 and 5 or more updates, these are the updates 1, 2, 2-4 and 3-5.
    """
    early_steps = steps[: _WARMUP_UPDATES + _TRACED_UPDATES]
    if len(early_steps) > 1:
        early_steps = early_steps[1:]
    return early_steps[-_TRACED_UPDATES:]


def _format_summary(seconds_by_rank: Tensor, steps: range) -> str:
    """Format seconds of (ranks, activities) as a table with one line for each activity."""
    lines = [
        f"Seconds per update, over updates {steps[0]} to {steps[-1]}:",
        f"{'':12} {'mean':>9} {'share':>6} {'least':>9} {'most':>9} of the ranks",
    ]
    for activity, seconds in zip(_ACTIVITIES, seconds_by_rank.t(), strict=True):
        share = seconds.sum() / seconds_by_rank.sum()
        lines.append(f"{activity:12} {seconds.mean():9.4f} {share:6.1%} {seconds.min():9.4f} {seconds.max():9.4f}")
    return "\n".join(lines) + "\n"
