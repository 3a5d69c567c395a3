"""Writing `events.jsonl`, the history of a run over all its restarts. docs/faults.md describes the format."""

import contextlib
import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, Literal

from xbackend.secrets import list_unrecorded_values, mask_secrets

EventKind = Literal["start", "finish", "stop", "failure", "skip", "damage"]


def record_event(path: Path, kind: EventKind, step: int | None, message: str, **details: object) -> None:
    """Append an event to the file at `path`, with any secrets in its message masked.

    `step` is the last update that had been made, and `details` are further JSON fields. An event that cannot be
    written is dropped, so that a full disk does not end the run or hide its error message.
    """
    event = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "event": kind,
        "step": step,
        "message": mask_secrets(message, list_unrecorded_values()),
        **details,
    }
    line = json.dumps(event) + "\n"

    with contextlib.suppress(OSError), path.open("a+b") as file:
        if _ends_in_torn_line(file):
            line = "\n" + line
        file.write(line.encode())


def _ends_in_torn_line(file: BinaryIO) -> bool:
    """Return whether a file that was opened for appending ends in the middle of a line, as after a crash."""
    size = file.tell()
    if size == 0:
        return False
    last_byte = os.pread(file.fileno(), 1, size - 1)
    return last_byte != b"\n"
