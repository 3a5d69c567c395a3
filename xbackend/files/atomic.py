"""Writing a file so that it appears whole or not at all, even where several processes write it at once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: Path, ending: str = "") -> Iterator[Path]:
    """A hidden file to write, which then takes the place of `path`. `ending` is for a writer that goes by it."""
    own = path.with_name(f".{os.urandom(4).hex()}{ending}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield own
        own.replace(path)
    finally:
        if own.exists():
            own.unlink()
