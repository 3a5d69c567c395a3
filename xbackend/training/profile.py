"""`xb train --profile`: a trace of a few updates, and where their time went."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from xbackend.backend import Backend

Phase = Literal["data", "compute", "optimizer"]
_Spans = list[tuple[float, float]]
_WARMUP_UPDATES, _TRACED_UPDATES = 2, 3
_PHASES: tuple[Phase, ...] = ("compute", "data", "optimizer")


class Profiler:
    """Every rank has one. Without a folder, it does nothing."""

    def __init__(self, backend: Backend, folder: Path | None, steps: range) -> None:
        self._backend, self._folder = backend, folder
        self._steps = steps[: _WARMUP_UPDATES + _TRACED_UPDATES][-_TRACED_UPDATES:] if folder else range(0)
        self._steps = self._steps[len(self._steps) > 1 and self._steps[0] == steps[0] :]
        self._stack, self._is_on = contextlib.ExitStack(), False
        self._seconds = dict.fromkeys(_PHASES, 0.0)

    @contextlib.contextmanager
    def update(self, step: int) -> Iterator[None]:
        if self._folder is None or step not in self._steps:
            yield
            return
        folder = self._folder / f"step-{self._steps[0]:08}" / f"rank{self._backend.rank}"
        if step == self._steps[0]:
            self._stack.enter_context(self._backend.profile(folder))
            self._backend.all_reduce(torch.zeros(1, device=self._backend.device))  # Profilers start unevenly.
        self._is_on = True
        yield
        self._is_on = False
        if step == self._steps[-1]:
            self._stack.close()
            self._report(folder)

    @contextlib.contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        started = time.perf_counter()
        with torch.profiler.record_function(f"xb::{name}"):
            yield
            self._backend.synchronize()
        self._seconds[name] += time.perf_counter() - started

    def _report(self, folder: Path) -> None:
        backend, traces = self._backend, sorted(folder.glob("*.pt.trace.json"))
        waits = exposed_collectives(json.loads(traces[-1].read_bytes())["traceEvents"]) if traces else {}
        own = [self._seconds[name] - waits.get(name, 0) for name in _PHASES]
        table = torch.zeros(backend.world_size, len(_PHASES) + 1)
        table[backend.rank] = torch.tensor([own[0], sum(waits.values()), *own[1:]]) / len(self._steps)
        table = backend.all_reduce(backend.to_device(table)).cpu()
        if backend.rank:
            return
        lines = [f"Seconds per update, over updates {self._steps[0]} to {self._steps[-1]}:"]
        lines.append(f"{'':12} {'mean':>9} {'share':>6} {'least':>9} {'most':>9} of the ranks")
        for name, column in zip(("compute", "collectives", "data", "optimizer"), table.t(), strict=True):
            share = column.sum() / table.sum()
            lines.append(f"{name:12} {column.mean():9.4f} {share:6.1%} {column.min():9.4f} {column.max():9.4f}")
        if not traces:
            lines.append("This platform's trace has another format, so collectives are counted with the rest.")
        summary = "".join(f"{line}\n" for line in lines)
        (folder.parent / "summary.txt").write_text(summary)
        print(f"{summary}The traces are in {folder.parent}", flush=True)


def exposed_collectives(events: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Per phase of a Chrome trace, the seconds in which a collective was under way and nothing was computed."""
    timed = [event for event in events if event.get("ph") == "X"]
    kernels = [event for event in timed if event.get("cat") == "kernel"]
    if kernels:
        collectives = _merged(event for event in kernels if "ccl" in event["name"].lower()[:5])
        work = [event for event in kernels if "ccl" not in event["name"].lower()[:5]]
    else:
        collectives = _merged(event for event in timed if event["name"].startswith(("gloo:", "c10d::")))
        threads = {event["tid"] for event in timed if event["name"].startswith("xb::")}
        work = [event for event in timed if event["name"].startswith("aten::") and event["tid"] in threads]
    busy, waits = _merged(work), dict[str, float]()
    for name in _PHASES:
        marks = (event for event in timed if event["name"] == f"xb::{name}" and event.get("cat") == "user_annotation")
        inside = _shared(collectives, _merged(marks))
        waits[name] = (_length(inside) - _length(_shared(inside, busy))) / 1e6
    return waits


def _merged(events: Iterable[dict[str, Any]]) -> _Spans:
    spans: _Spans = []
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def _shared(first: _Spans, second: _Spans) -> _Spans:
    spans, ours, theirs = [], 0, 0
    while ours < len(first) and theirs < len(second):
        start, end = max(first[ours][0], second[theirs][0]), min(first[ours][1], second[theirs][1])
        spans += [(start, end)] * (start < end)
        ours, theirs = (ours + 1, theirs) if first[ours][1] == end else (ours, theirs + 1)
    return spans


def _length(spans: _Spans) -> float:
    return sum(end - start for start, end in spans)
