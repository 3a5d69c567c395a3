"""Write files with `fsync`, so that a checkpoint survives a crash of the machine."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to disk, on the file systems that can do so."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def open_durably(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, and flush its content to disk when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, content: bytes) -> None:
    """Write `content` to `path`, and return once it is on disk."""
    with open_durably(path) as file:
        file.write(content)
