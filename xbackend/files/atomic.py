"""Writing a file so that it appears whole or not at all, even where several processes write it at once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: Path, ending: str = "") -> Iterator[Path]:
    """Yield a hidden temporary path to write to, which takes the place of `path` if the block succeeds.

    `ending` ends the temporary name, for a writer that chooses its format by the file's extension.
    """
    temporary = path.with_name(f".{os.urandom(4).hex()}{ending}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        if temporary.exists():
            temporary.unlink()
