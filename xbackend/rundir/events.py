"""`events.jsonl`: what has happened to a run, over all its restarts. docs/faults.md has the format."""

import contextlib
import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from xbackend.secrets import masked, unrecorded_values

Kind = Literal["start", "finish", "stop", "failure", "skip", "damage"]


def record_event(path: Path, kind: Kind, step: int | None, message: str, **details: Any) -> None:
    """`step` is the last update that had been made. A full disk costs the event, and not the run or its message."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    message = masked(message, unrecorded_values())
    line = json.dumps({"time": time, "event": kind, "step": step, "message": message, **details}) + "\n"
    with contextlib.suppress(OSError), path.open("a+b") as file:
        is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(("\n" * is_torn + line).encode())
