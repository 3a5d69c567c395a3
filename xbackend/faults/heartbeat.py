"""Write and read heartbeats: each rank's latest status, in a JSON file that outlives the rank.

Each rank's watchdog thread rewrites `RANK.json` about once a second. After a hang or a crash, `diagnosis.py` compares
the files to find the rank at fault. All ranks write to one folder that every node shares, which is the `folder`
argument of the functions here.
"""

import contextlib
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from xbackend.files.atomic import atomic_write

#: An empty file that exists once some process has reported the run's failure.
_FAILURE_REPORTED = "verdict"
_HEARTBEAT_FILES = "[0-9]*.json"
#: The hidden temporary files that ranks leave behind if they are killed while writing.
_DRAFT_FILES = ".*.json"

#: A rank writes at least this many heartbeats within the job's timeout.
_MIN_HEARTBEATS_PER_TIMEOUT = 20
#: The file system gets fewer heartbeats than this from all ranks together, unless the timeout is very short.
_MAX_HEARTBEATS_PER_SECOND = 100


@dataclass(frozen=True)
class Heartbeat:
    """One rank's report on itself. Its fields are the keys of the heartbeat file."""

    rank: int
    host: str
    pid: int
    #: Grows with every heartbeat. Clocks differ between nodes, so this is what shows a rank to be alive.
    count: int
    #: The last update that the rank has finished.
    step: int
    #: False while the rank is still starting.
    is_training: bool
    #: The stacks of the rank's main thread and of its busy helper threads, as text.
    stack: str
    #: Whether the rank waits for other ranks or for its device, as far as its stack tells.
    is_waiting: bool
    #: Whether this is the rank's final heartbeat, so that its silence is no sign of a fault.
    has_ended: bool = False
    #: A failure of the rank's own, as opposed to one that follows from another rank's.
    error: str | None = None

    @property
    def progress_phrase(self) -> str:
        """How far the rank had come, for messages: "after update 12" or "while starting"."""
        if self.is_training:
            return f"after update {self.step}"
        return "while starting"


def heartbeat_interval(timeout_seconds: float, world_size: int) -> float:
    """Return the seconds between a rank's heartbeats: about one, more in a large job, and less for a short timeout."""
    for_timeout = timeout_seconds / _MIN_HEARTBEATS_PER_TIMEOUT
    for_file_system = 1 + world_size / _MAX_HEARTBEATS_PER_SECOND
    return min(for_timeout, for_file_system)


def _heartbeat_path(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.json"


def write_heartbeat(folder: Path, heartbeat: Heartbeat) -> None:
    """Replace the rank's heartbeat file. A heartbeat that cannot be written is dropped."""
    path = _heartbeat_path(folder, heartbeat.rank)
    content = json.dumps(asdict(heartbeat), indent=1).encode()
    try:
        if not folder.is_dir():
            return  # A heartbeat must not bring back a run's folder that the user has moved or deleted.
        with atomic_write(path, ".json") as draft:
            draft.write_bytes(content)
    except OSError:
        with contextlib.suppress(OSError):  # A full disk may still allow overwriting the file in place.
            path.write_bytes(content)


def is_writable(folder: Path) -> bool:
    """Return whether a file can be written in `folder`. If not, missing heartbeats do not indicate dead ranks."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b"\n"))
    except OSError:
        return False


def last_heartbeat_time(folder: Path, rank: int) -> float:
    """Return when the rank's heartbeat was written, by the file system's clock, which is the same for all nodes."""
    return _heartbeat_path(folder, rank).stat().st_mtime


def read_heartbeats(folder: Path) -> dict[int, Heartbeat]:
    """Return each rank's latest heartbeat, in the order of the ranks. Files that cannot be read are left out."""
    heartbeats = {}
    for path in folder.glob(_HEARTBEAT_FILES):
        with contextlib.suppress(OSError, ValueError, TypeError):
            heartbeat = Heartbeat(**json.loads(path.read_bytes()))
            heartbeats[heartbeat.rank] = heartbeat
    return dict(sorted(heartbeats.items()))


def clear_heartbeats(folder: Path) -> None:
    """Create `folder`, and remove the last attempt's heartbeats and mark of failure. Call this before ranks start."""
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        leftovers = [*folder.glob(_HEARTBEAT_FILES), *folder.glob(_DRAFT_FILES), folder / _FAILURE_REPORTED]
        for path in leftovers:
            path.unlink(missing_ok=True)


def claim_failure_report(folder: Path) -> bool:
    """Return True for the first process, on any node, that asks to report the run's failure."""
    try:
        (folder / _FAILURE_REPORTED).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        return True  # Where the mark cannot be made, several reports are better than none.
    return True


def is_failure_reported(folder: Path) -> bool:
    """Return whether some process has claimed the report of the run's failure."""
    return (folder / _FAILURE_REPORTED).exists()
