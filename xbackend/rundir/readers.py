"""A run that reads another run's export leaves its address there, so that starting again spares the export."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from xbackend.files.atomic import atomic_write

#: In a run's folder: a file for each other run that reads it, with the path of that run's folder.
READERS = "readers"


def register_reader(reader: Path, *, runs: Iterable[Path]) -> None:
    """A run that cannot be written to, such as another user's, is passed over."""
    address = os.fsencode(reader.resolve())
    name = hashlib.sha256(address).hexdigest()[:16]
    for run in runs:
        with contextlib.suppress(OSError):
            (run / READERS).mkdir(exist_ok=True)
            with atomic_write(run / READERS / name) as own:
                own.write_bytes(address)


def readers_of(run: Path) -> list[Path]:
    """Their folders, which may since have gone, or hold another job."""
    found = []
    for entry in (run / READERS).glob("*"):
        with contextlib.suppress(OSError):
            found.append(Path(os.fsdecode(entry.read_bytes())))
    return found
