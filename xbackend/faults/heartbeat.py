"""What each rank last said of itself, in a file of its own, which outlives it."""

import contextlib
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

VERDICT = "verdict"


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    host: str
    pid: int
    #: Grows with every heartbeat. Clocks differ between nodes, so this is what shows a rank to be alive.
    count: int
    #: The last update that it has finished.
    step: int
    is_training: bool
    stack: str
    #: For other ranks or for the device, as far as its stack tells.
    is_waiting: bool
    #: It has said its last.
    has_ended: bool = False
    #: A failure of its own, as opposed to one that follows from another rank's.
    error: str | None = None

    @property
    def when(self) -> str:
        return f"after update {self.step}" if self.is_training else "while starting"


def interval(timeout: float, ranks: int) -> float:
    """The seconds between heartbeats. However many ranks there are, the file system gets under 100 a second."""
    return min(timeout / 20, 1 + ranks / 100)


def write_heartbeat(folder: Path, heartbeat: Heartbeat) -> None:
    path, draft = folder / f"{heartbeat.rank}.json", folder / f".{heartbeat.rank}.json"
    content = json.dumps(asdict(heartbeat), indent=1).encode()
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):  # A full disk may still have the room that the last heartbeat took.
            path.write_bytes(content)


def is_writable(folder: Path) -> bool:
    """If it is not, silence says nothing about the ranks."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b"\n"))
    except OSError:
        return False


def written_at(folder: Path, rank: int) -> float:
    """By the file system's clock, which is one for all nodes."""
    return (folder / f"{rank}.json").stat().st_mtime


def read_heartbeats(folder: Path) -> dict[int, Heartbeat]:
    heartbeats = {}
    for path in folder.glob("[0-9]*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            heartbeat = Heartbeat(**json.loads(path.read_bytes()))
            heartbeats[heartbeat.rank] = heartbeat
    return dict(sorted(heartbeats.items()))


def clear_heartbeats(folder: Path) -> None:
    """Before the ranks start. The verdict on the last failure goes too."""
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        for path in (*folder.glob("[0-9]*.json"), *folder.glob(".[0-9]*.json"), folder / VERDICT):
            path.unlink(missing_ok=True)


def claim_verdict(folder: Path) -> bool:
    """True for the first process to report a failure, of all on all nodes."""
    try:
        (folder / VERDICT).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
