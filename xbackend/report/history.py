"""Reads a run's starts, stops and failures from its `events.jsonl`, for the report.

Each line is a JSON object such as `{"event": "start", "step": 100, "time": "..."}`. An attempt begins with `start`, and
ends with an "outcome": `finish`, `stop` or `failure`. `skip` records a skipped update, and `damage` a damaged
checkpoint. The file may be corrupt or still being written, so no field is trusted.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import parse_json
from xbackend.files.text import decode
from xbackend.report.layout import RankLayout, parse_layout
from xbackend.rundir.redaction import redact_text

#: The kinds of event that end an attempt, each with the state that it leaves the run in.
_STATE_AFTER_OUTCOME = {"finish": "finished", "stop": "stopped", "failure": "failed"}
_SHOWN_KINDS = ("start", "skip", "damage", *_STATE_AFTER_OUTCOME)

_MAX_MESSAGE_LENGTH = 4000
_MAX_DEVICE_LENGTH = 200
#: A float holds every step below this exactly.
_STEP_LIMIT = 2**53
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass(frozen=True)
class Event:
    """One row of the page's table of restarts."""

    #: The kind that the file states, or `killed` for an outcome that the file lacks.
    kind: str
    #: The last update before the event, or None if it is not known.
    step: int | None
    #: The formatted time in UTC, or the empty string if it is not known.
    time: str = ""
    message: str = ""
    layout: RankLayout | None = None
    device: str = ""
    #: Consecutive skipped updates are merged into one event. These fields give their number and the last one's step.
    count: int = 1
    last_step: int | None = None


@dataclass(frozen=True)
class EventLog:
    events: list[Event]
    #: The number of lines that are not JSON objects.
    unreadable_lines: int


def read_events(path: Path, secrets: list[str]) -> EventLog:
    """Return the events that the page shows, with each of `secrets` masked in their messages.

    Consecutive skips are merged, and a `killed` event is inserted for each earlier attempt that recorded no outcome.
    """
    events = []
    unreadable_lines = 0
    with path.open("rb") as lines:
        for line in lines:
            if not line.strip():
                continue
            record = _parse_record(line, path)
            if record is None:
                # A last line without a line end may still be being written.
                if line.endswith(b"\n"):
                    unreadable_lines += 1
            elif record.get("event") in _SHOWN_KINDS:
                events.append(_parse_event(record, secrets))

    events = _insert_killed_events(_merge_skips(events))
    return EventLog(events, unreadable_lines)


def list_restarts(events: Sequence[Event]) -> list[Event]:
    """Return every start but the first."""
    starts = [event for event in events if event.kind == "start"]
    return starts[1:]


def describe_state(events: Sequence[Event]) -> str:
    """Return the run's present state in a few words, from its latest start or outcome."""
    for event in reversed(events):
        if event.kind == "start":
            return "running, or killed"
        if event.kind in _STATE_AFTER_OUTCOME:
            return _STATE_AFTER_OUTCOME[event.kind]
    return "unknown"


def _parse_record(line: bytes, path: Path) -> Mapping[str, object] | None:
    """Return the JSON object on the line, or None if the line holds anything else."""
    try:
        record = parse_json(decode(line, path), path)
    except (ValueError, InputError):
        return None
    return record if isinstance(record, dict) else None


def _parse_event(record: Mapping[str, object], secrets: list[str]) -> Event:
    """Convert a JSON record into an `Event`. Its fields may be missing or of any type."""
    step = record.get("step")
    if type(step) is not int or abs(step) >= _STEP_LIMIT:
        step = None
    return Event(
        kind=str(record["event"]),
        step=step,
        time=_format_utc(record.get("time")),
        message=_clean_message(str(record.get("message") or ""), secrets),
        layout=parse_layout(record.get("layout")),
        device=_describe_device(record),
    )


def _clean_message(message: str, secrets: list[str]) -> str:
    """Remove terminal colours and secrets from a message, and the middle of a very long one."""
    message = _TERMINAL_CODES.sub("", message)
    message = redact_text(message, secrets).strip()
    if len(message) <= _MAX_MESSAGE_LENGTH:
        return message
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{message[:half]}\n…\n{message[-half:]}"


def _describe_device(record: Mapping[str, object]) -> str:
    """Return a text such as `CPU · cuda, emulated` for the record of a start."""
    device = str(record.get("device") or "")
    platform = str(record.get("platform") or "")
    if record.get("emulated"):
        platform += ", emulated"
    known_parts = [part for part in (device, platform) if part]
    return " · ".join(known_parts)[:_MAX_DEVICE_LENGTH]


def _format_utc(time: object) -> str:
    """Return an ISO time as a date and a time in UTC, or the empty string if `time` is invalid."""
    try:
        moment = datetime.fromisoformat(str(time))
        if moment.tzinfo:
            moment = moment.astimezone(UTC)
        return f"{moment:%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError):
        return ""


def _merge_skips(events: Iterable[Event]) -> list[Event]:
    """Merge each series of skipped updates into its first event."""
    merged: list[Event] = []
    for event in events:
        follows_skip = bool(merged) and merged[-1].kind == "skip"
        if event.kind == "skip" and follows_skip:
            merged[-1] = replace(merged[-1], count=merged[-1].count + 1, last_step=event.step)
        else:
            merged.append(event)
    return merged


def _insert_killed_events(events: Iterable[Event]) -> list[Event]:
    """Insert a `killed` event wherever a start follows another start with no outcome between them.

    A damaged checkpoint is found while the next attempt is starting, so `start, damage, start` becomes `start, killed,
    damage, start`.
    """
    result = []
    pending_damage = []
    is_running = False
    for event in events:
        if event.kind == "damage":
            pending_damage.append(event)
            continue

        if event.kind == "start":
            if is_running:
                result.append(Event("killed", step=None, message="The run ended without recording why."))
            is_running = True
        elif event.kind in _STATE_AFTER_OUTCOME:
            is_running = False

        result += pending_damage
        result.append(event)
        pending_damage.clear()
    return result + pending_damage
