"""A run's starts and endings, from `events.jsonl`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.files.documents import parse_json
from xbackend.files.text import decode
from xbackend.report.layout import Layout, parse_layout
from xbackend.rundir.redaction import redacted_text

ENDINGS = {"finish": "finished", "stop": "stopped", "failure": "failed"}
_KINDS = ("start", "skip", "damage", *ENDINGS)
_LONGEST_MESSAGE = 4000
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass(frozen=True)
class Event:
    #: As the file has it, or `killed` for an ending that it lacks.
    kind: str
    step: int | None
    time: str = ""
    message: str = ""
    layout: Layout | None = None
    device: str = ""
    #: Of skipped updates in a row, which are one event: how many, and the last.
    count: int = 1
    last_step: int | None = None


def read_events(path: Path, secrets: list[str]) -> tuple[list[Event], int]:
    """With the count of lines that are no JSON objects."""
    events, unread = [], 0
    with path.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                record = parse_json(decode(line, path), path)
            except (ValueError, InputError):
                record = None
            if not isinstance(record, dict):
                unread += line.endswith(b"\n")  # The last may still be being written.
            elif record.get("event") in _KINDS:
                events.append(_event(record, secrets))
    return list(_with_kills(_with_skips_joined(events))), unread


def _event(record: dict[str, Any], secrets: list[str]) -> Event:
    step = record.get("step")
    message = redacted_text(_TERMINAL_CODES.sub("", str(record.get("message") or "")), secrets).strip()
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]}\n…\n{message[-_LONGEST_MESSAGE // 2 :]}"
    platform = f"{record.get('platform') or ''}{', emulated' * bool(record.get('emulated'))}"
    device = " · ".join(filter(None, (str(record.get("device") or ""), platform)))[:200]
    step = step if type(step) is int and abs(step) < 2**53 else None
    return Event(record["event"], step, _utc(record.get("time")), message, parse_layout(record.get("layout")), device)


def _utc(time: object) -> str:
    try:
        moment = datetime.fromisoformat(str(time))
        return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError):
        return ""


def _with_skips_joined(events: Iterable[Event]) -> list[Event]:
    joined: list[Event] = []
    for event in events:
        if joined and event.kind == joined[-1].kind == "skip":
            joined[-1] = replace(joined[-1], count=joined[-1].count + 1, last_step=event.step)
        else:
            joined.append(event)
    return joined


def _with_kills(events: Iterable[Event]) -> Iterator[Event]:
    """A damaged checkpoint is found on the way to a start, so it belongs to what follows the kill."""
    is_running = False
    damage: list[Event] = []
    for event in events:
        if event.kind == "damage":
            damage.append(event)
            continue
        if event.kind == "start" and is_running:
            yield Event("killed", None, message="It ended without a word.")
        is_running = event.kind not in ENDINGS and (is_running or event.kind == "start")
        yield from (*damage, event)
        damage.clear()
    yield from damage


def restarts(events: list[Event]) -> list[Event]:
    return [event for event in events if event.kind == "start"][1:]


def state(events: list[Event]) -> str:
    last = next((event.kind for event in reversed(events) if event.kind in ("start", *ENDINGS)), None)
    return "unknown" if last is None else ENDINGS.get(last, "running, or killed")
