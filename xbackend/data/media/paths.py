"""Resolves the paths in lists and manifests, which may have been written on Windows or macOS."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from xbackend.errors import InputError

#: Matches the start of an absolute Windows path, such as `C:\data` or `\\server\share`.
WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]|\\\\")


class PathResolver:
    """Resolves paths as Windows and macOS do, without regard to letter case. Each folder is listed at most once."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, str]] = {}

    def find_files(self, folder: Path, names: Iterable[str]) -> Iterator[Path]:
        """Yield the path of each of `names` that is a file in `folder`. A dangling link raises InputError."""
        listing = self._list_folder(str(folder))
        for name in names:
            # Most names do not exist, and the cached listing answers that without a system call.
            if listing and fold_case(name) not in listing:
                continue

            path = self.resolve(folder, name)
            if os.path.isfile(path):
                yield Path(path)
            else:
                refuse_dangling_link(path)

    def find_first_file(self, folder: Path, names: Iterable[str]) -> Path | None:
        """Return the first of `names` that is a file in `folder`."""
        return next(self.find_files(folder, names), None)

    def resolve(self, folder: Path, written: str) -> str:
        """Resolve the path `written`, as a user wrote it, relative to `folder`.

        Surrounding quotes are removed, and an exact match wins. Otherwise backslashes become slashes and letter case is
        ignored, so `Images\\Cat.JPG` finds `images/cat.jpg`. If nothing matches, a path that does not exist is
        returned, for the caller to report.
        """
        written = written.strip()
        if written.startswith('"') and written.endswith('"'):
            written = written[1:-1]

        path = os.path.join(folder, os.path.expanduser(written))
        if os.path.exists(path):
            return path
        if WINDOWS_DRIVE.match(written):
            return written

        path = os.path.normpath(os.path.join(folder, written.replace("\\", "/")))
        return self._find_in_any_case(path) or path

    def _find_in_any_case(self, path: str) -> str | None:
        """Return the existing path that equals `path` apart from letter case, or None if there is none."""
        if os.path.exists(path):
            return path

        parent, name = os.path.split(path)
        if not name:
            return None
        return self._list_folder(parent).get(fold_case(name))

    def _list_folder(self, folder: str) -> dict[str, str]:
        """Return the paths in `folder` by their case-folded names. A folder that cannot be listed has none."""
        if folder in self._listings:
            return self._listings[folder]

        listing = {}
        real_folder = self._find_in_any_case(folder)
        if real_folder and os.path.isdir(real_folder) and os.access(real_folder, os.R_OK):
            for name in sorted(os.listdir(real_folder)):
                listing[fold_case(name)] = os.path.join(real_folder, name)
        self._listings[folder] = listing
        return listing


def fold_case(name: str) -> str:
    """Return a form of `name` that is the same in every letter case and Unicode normal form."""
    return unicodedata.normalize("NFC", name).casefold()


def without_extension(path: str | Path) -> str:
    """Return `path` without its last extension: `cats/a.jpg.txt` becomes `cats/a.jpg`."""
    return os.path.splitext(path)[0]


def refuse_dangling_link(path: Path | str) -> None:
    """Raise InputError if `path` is a symbolic link whose target does not exist."""
    if os.path.islink(path) and not os.path.exists(path):
        raise InputError(f"{path} is a link to {os.readlink(path)}, which does not exist. Fix or remove the link.")
