"""Finding the file that a list or a manifest means, whichever system it was written on."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from xbackend.data.media.rows import WINDOWS_DRIVE
from xbackend.data.media.walk import refuse_dangling


class PathFinder:
    def __init__(self) -> None:
        self._folders: dict[str, dict[str, str]] = {}

    def files_in(self, folder: Path, names: Iterable[str]) -> Iterator[Path]:
        """Those of `names` that are there."""
        present = self._names_in(str(folder))
        for name in names:
            # Most names are not there, and one look at the folder tells that for all its files.
            if present and _folded(name) not in present:
                continue
            path = self.find(folder, name)
            if os.path.isfile(path):
                yield Path(path)
            else:
                refuse_dangling(path)

    def first_in(self, folder: Path, names: Iterable[str]) -> Path | None:
        return next(self.files_in(folder, names), None)

    def find(self, folder: Path, written: str) -> str:
        """The file that a system without letter case would open. If there is none, the path as written."""
        written = written.strip()
        if written[:1] == written[-1:] == '"':
            written = written[1:-1]
        if os.path.exists(path := os.path.join(folder, os.path.expanduser(written))):
            return path
        if WINDOWS_DRIVE.match(written):
            return written
        path = os.path.normpath(os.path.join(folder, written.replace("\\", "/")))
        return self._in_any_case(path) or path

    def _in_any_case(self, path: str) -> str | None:
        if os.path.exists(path):
            return path
        parent, name = os.path.split(path)
        return self._names_in(parent).get(_folded(name)) if name else None

    def _names_in(self, parent: str) -> dict[str, str]:
        """The paths in a folder by their folded names. Empty if it cannot be listed."""
        if parent not in self._folders:
            real = self._in_any_case(parent)
            names = sorted(os.listdir(real)) if real and os.path.isdir(real) and os.access(real, os.R_OK) else []
            self._folders[parent] = {_folded(other): os.path.join(str(real), other) for other in names}
        return self._folders[parent]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
