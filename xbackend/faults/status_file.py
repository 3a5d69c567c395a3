"""Read and write the status file through which a launch script from `xb render` and its workers communicate.

Launchers such as torchrun do not reliably forward signals or exit statuses. So the script, called the rendered script
below, and its workers append these lines to a shared file:

    training TIMEOUT   from a worker: training begins, and a stop may take this many seconds
    saving PID         from a worker: this process has received a stop signal itself
    exit STATUS        from a worker: the script is to exit with this status
    stop SIGNAL        from the script: finish the update, save and end
    abandon            from the script: end without waiting for a save
"""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.faults.stop_reasons import STOP_REASONS

#: The environment variable that holds the path of the status file.
STATUS_FILE_VARIABLE = "XB_STATUS"

#: The seconds that this process may take to save. None until it has received a stop signal itself.
_own_save_seconds: float | None = None


def append_to_status_file(line: str) -> bool:
    """Append `line` to the status file. Return False if no rendered script started this process, or writing failed."""
    try:
        with open(os.environ[STATUS_FILE_VARIABLE], "a", encoding="ascii") as file:
            file.write(f"{line}\n")
    except (KeyError, OSError):
        return False
    return True


@dataclass
class ScriptStatus:
    """What a rendered script and its workers have written to their status file so far."""

    #: The job's `backend.timeout_seconds`, or 0 until training begins.
    timeout_seconds: float = 0.0
    #: The signal for which the script has asked its workers to stop.
    stop_signal: str | None = None
    #: The process ids of the workers that have received a signal themselves.
    saving_workers: set[int] = field(default_factory=set)
    #: Whether the script no longer waits for a save, as after a second Ctrl-C.
    is_abandoned: bool = False


def read_script_status() -> ScriptStatus:
    """Read the status file. The result is empty if no rendered script has started this process."""
    status = ScriptStatus()
    try:
        text = Path(os.environ[STATUS_FILE_VARIABLE]).read_text(encoding="ascii", errors="replace")
    except (KeyError, OSError):
        return status

    for line in text.splitlines():
        keyword, _, value = line.partition(" ")
        with contextlib.suppress(ValueError):  # Appends from several nodes can corrupt a line.
            if keyword == "training":
                status.timeout_seconds = float(value)
            elif keyword == "stop" and value in STOP_REASONS:
                status.stop_signal = status.stop_signal or value
            elif keyword == "saving":
                status.saving_workers.add(int(value))
            elif keyword == "abandon":
                status.is_abandoned = True
    return status


def announce_save(timeout_seconds: float) -> None:
    """Record that this process has received a stop signal, and needs up to `timeout_seconds` to save.

    The same signal may end the launcher. Without this record, the workers would then be ended too, before they save.
    """
    global _own_save_seconds
    if _own_save_seconds is None:
        _own_save_seconds = timeout_seconds
        append_to_status_file(f"saving {os.getpid()}")


def get_save_grace_seconds() -> float:
    """Return how long this process may outlive its launcher, which is 0 unless it has been asked to stop and save."""
    status = read_script_status()
    if status.is_abandoned:
        return 0.0
    if _own_save_seconds is not None:
        return _own_save_seconds
    if status.stop_signal:
        return status.timeout_seconds
    return 0.0
