"""Writing a file so that it appears whole or not at all, even where several processes write it at once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a hidden temporary path to write to, which replaces `path` if the block succeeds.

    `suffix` is appended to the temporary name, for a writer that chooses its format by the file's extension.
    """
    temporary = path.with_name(f".{os.urandom(4).hex()}{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        if temporary.exists():
            temporary.unlink()
