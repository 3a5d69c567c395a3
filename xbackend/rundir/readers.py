"""Record which other runs read a run's exported weights.

If run B trains from `A/exports/step-00000100`, B registers itself in `A/readers/`. When run A is started afresh,
`start.py` consults that folder, and leaves the export in place instead of moving it away.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from xbackend.files.atomic import atomic_write

#: The subfolder of a run's folder that has one file for each reader. The file contains the reader's path.
READERS = "readers"
#: Each such file is named with this many digits of the path's hash.
_NAME_DIGITS = 16


def register_reader(reader: Path, *, runs: Iterable[Path]) -> None:
    """Record in each of `runs` that the run in the folder `reader` reads it.

    A run that cannot be written to, such as another user's, is skipped.
    """
    reader_path = os.fsencode(reader.resolve())
    name = hashlib.sha256(reader_path).hexdigest()[:_NAME_DIGITS]
    for run in runs:
        with contextlib.suppress(OSError):
            (run / READERS).mkdir(exist_ok=True)
            with atomic_write(run / READERS / name) as draft:
                draft.write_bytes(reader_path)


def list_readers(run: Path) -> list[Path]:
    """Return the folders of the runs that registered as readers of `run`. They may be gone, or hold another job."""
    readers = []
    for entry in (run / READERS).glob("*"):
        with contextlib.suppress(OSError):
            reader_path = os.fsdecode(entry.read_bytes())
            readers.append(Path(reader_path))
    return readers
