"""Reads a profiler's Chrome trace, to find how long each phase of an update waited for collectives.

`xb train --profile` uses this for its summary. A collective is "exposed" while no computation overlaps it.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

Phase = Literal["data", "compute", "optimizer"]
PHASES: tuple[Phase, ...] = ("compute", "data", "optimizer")
#: A phase appears in a trace under its name with this prefix.
PHASE_PREFIX = "xb::"
#: Matches the start of a collective kernel's name, such as `ncclDevKernel_AllReduce` or `HcclAllGather`.
_COLLECTIVE_KERNEL = re.compile(r".{0,2}ccl", re.IGNORECASE)

#: One JSON object of a trace's `traceEvents`. Its start `ts` and duration `dur` are in microseconds.
TraceEvent = dict[str, Any]


class _Span(NamedTuple):
    """An interval of time in microseconds."""

    start: float
    end: float


def measure_exposed_collectives(events: Iterable[TraceEvent]) -> dict[str, float]:
    """Return, for each phase, the seconds in which a collective was under way and nothing was being computed.

    A trace with device kernels is judged by those alone. In a trace from the CPU, the collectives are the `gloo:` and
    `c10d::` events, and the computation is the training thread's `aten::` operators.
    """
    # The format marks an event that has a duration with the phase letter X.
    timed_events = [event for event in events if event.get("ph") == "X"]

    kernels = [event for event in timed_events if event.get("cat") == "kernel"]
    if kernels:
        communicating = _merge_spans(event for event in kernels if _is_collective_kernel(event))
        computing = _merge_spans(event for event in kernels if not _is_collective_kernel(event))
    else:
        communicating = _merge_spans(event for event in timed_events if event["name"].startswith(("gloo:", "c10d::")))
        computing = _merge_spans(_select_training_thread_operators(timed_events))

    annotations = [event for event in timed_events if event.get("cat") == "user_annotation"]
    exposed_seconds: dict[str, float] = {}
    for phase in PHASES:
        phase_spans = _merge_spans(event for event in annotations if event["name"] == PHASE_PREFIX + phase)
        in_phase = _intersect_spans(communicating, phase_spans)
        overlapped = _intersect_spans(in_phase, computing)
        exposed_seconds[phase] = (_total_length(in_phase) - _total_length(overlapped)) / 1e6
    return exposed_seconds


def _is_collective_kernel(event: TraceEvent) -> bool:
    return _COLLECTIVE_KERNEL.match(event["name"]) is not None


def _select_training_thread_operators(events: list[TraceEvent]) -> list[TraceEvent]:
    """Return the torch operators of the threads that ran a phase. A collective's own threads run operators too."""
    training_threads = {event["tid"] for event in events if event["name"].startswith(PHASE_PREFIX)}
    operators = [event for event in events if event["name"].startswith("aten::")]
    return [event for event in operators if event["tid"] in training_threads]


def _merge_spans(events: Iterable[TraceEvent]) -> list[_Span]:
    """Return the time that `events` cover, as sorted spans that do not overlap."""
    spans = [_Span(event["ts"], event["ts"] + event["dur"]) for event in events]
    merged: list[_Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            previous = merged.pop()
            merged.append(_Span(previous.start, max(previous.end, span.end)))
        else:
            merged.append(span)
    return merged


def _intersect_spans(left: list[_Span], right: list[_Span]) -> list[_Span]:
    """Return the time that both lists cover. Each list must be sorted, and its spans must not overlap."""
    overlaps = []
    left_index = 0
    right_index = 0
    while left_index < len(left) and right_index < len(right):
        start = max(left[left_index].start, right[right_index].start)
        end = min(left[left_index].end, right[right_index].end)
        if start < end:
            overlaps.append(_Span(start, end))

        # The span that ends first can overlap nothing further.
        if left[left_index].end == end:
            left_index += 1
        else:
            right_index += 1
    return overlaps


def _total_length(spans: list[_Span]) -> float:
    return sum(span.end - span.start for span in spans)
