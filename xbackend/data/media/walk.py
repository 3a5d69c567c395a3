"""Lists the files below a data folder, and logs the hidden or excluded files that it skips.

Files inherit two settings from the names of their folders. A name such as `val` holds them out for validation or
testing. By the convention of kohya's trainers, a name such as `10_ohwx woman` repeats them ten times, and gives them
the fallback caption "ohwx woman".
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.folder_names import RepeatFolder, is_held_out, is_numbered, parse_repeat_folder
from xbackend.data.media.formats import CAPTION_EXTENSIONS, MEDIA_EXTENSIONS
from xbackend.data.media.paths import refuse_dangling_link
from xbackend.data.media.rows import FileMessages
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

#: Operating systems and file servers keep thumbnails and deleted files in these folders.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle", "lost+found", "System Volume Information")
#: A dangling link with one of these extensions may stand for data, so it stops the job.
_NEEDED_EXTENSIONS = (*MEDIA_EXTENSIONS, *CAPTION_EXTENSIONS, ".csv", ".json", ".jsonl", "")

_HIDDEN = "leaving out {} that are hidden or are system files"
_IN_SUBFOLDERS = "leaving out {} in subfolders, as data.subfolders is false"


@dataclass(frozen=True, slots=True)
class FolderEntry:
    """A file or a folder, with the settings that it inherits from the names of its parent folders."""

    path: Path
    #: The repeat count and the caption from the nearest folder that is named like `10_ohwx woman`, if there is one.
    repeat_folder: RepeatFolder | None = None
    #: Whether a folder is named like `val` or `test`.
    is_held_out: bool = False

    @property
    def extension(self) -> str:
        return self.path.suffix.lower()


class FolderWalker:
    """Lists the files below a folder. It never enters `excluded_folders`, which are the job's cache and output."""

    def __init__(self, data: Data, excluded_folders: set[Path], left_out: FileMessages) -> None:
        self._data = data
        self._excluded_folders = excluded_folders
        self._left_out = left_out

    def list_files(self, root: Path, *, parse_root_name: bool) -> list[FolderEntry]:
        """Return the files below `root` in the order of their names. Links are followed, and each folder comes once.

        With `parse_root_name`, a count of repeats in the name of `root` itself applies too.
        """
        repeat_folder = None
        absolute_root = Path(os.path.abspath(root))
        if parse_root_name and is_numbered(absolute_root.name):
            siblings = []
            if os.access(absolute_root.parent, os.R_OK):
                siblings = _list_subfolder_names(_scan_folder(absolute_root.parent))
            repeat_folder = self._parse_repeat_folder(absolute_root, siblings)

        visited = self._excluded_folders | {root.resolve()}
        return list(self._walk(FolderEntry(root, repeat_folder), visited, is_subfolder=False))

    def _walk(self, folder: FolderEntry, visited: set[Path], *, is_subfolder: bool) -> Iterator[FolderEntry]:
        """Yield the files below `folder`, depth first. Resolved folders are added to `visited`, against link cycles."""
        entries = _scan_folder(folder.path)
        subfolders = _list_subfolder_names(entries)
        numbered_subfolders = list(filter(is_numbered, subfolders))

        for entry in entries:
            path = folder.path / entry.name
            if self._is_hidden(entry.name):
                self._log_hidden(path)
                continue

            if not os.path.isdir(entry):
                if is_subfolder and not self._data.subfolders:
                    self._left_out.add(_IN_SUBFOLDERS, path)
                else:
                    yield self._make_file_entry(path, folder)
                continue

            if path.resolve() in visited:
                continue
            visited.add(path.resolve())

            held_out = folder.is_held_out or self._is_named_held_out(entry.name, subfolders)
            repeat_folder = folder.repeat_folder
            if self._data.subfolders and not held_out:
                repeat_folder = self._parse_repeat_folder(path, numbered_subfolders) or repeat_folder
            elif not os.access(path, os.R_OK):
                # This folder would not be trained on anyway, so being unreadable is not an error.
                note(f"leaving out the folder {path}, which cannot be read")
                continue
            yield from self._walk(FolderEntry(path, repeat_folder, held_out), visited, is_subfolder=True)

    def _make_file_entry(self, path: Path, folder: FolderEntry) -> FolderEntry:
        """Return the entry of a file in `folder`. A dangling link that may be training data raises InputError."""
        entry = FolderEntry(path, folder.repeat_folder, folder.is_held_out)
        if not uses_legacy_rules(self._data) and not entry.is_held_out and entry.extension in _NEEDED_EXTENSIONS:
            refuse_dangling_link(path)
        return entry

    def _is_hidden(self, name: str) -> bool:
        if name.startswith("."):
            return True
        return not uses_legacy_rules(self._data) and name in _SYSTEM_FOLDERS

    def _is_named_held_out(self, name: str, siblings: list[str]) -> bool:
        return self._data.named_splits and not uses_legacy_rules(self._data) and is_held_out(name, siblings)

    def _parse_repeat_folder(self, folder: Path, siblings: list[str]) -> RepeatFolder | None:
        """Parse a name such as `10_cats` and print a note about it. Return None if `data.folder_repeats` is off."""
        if not self._data.folder_repeats:
            return None

        repeat_folder = parse_repeat_folder(folder, siblings)
        if repeat_folder and repeat_folder.repeats > 1:
            note(
                f"{folder} repeats {repeat_folder.repeats} times because of the number in its name. "
                "To turn this off, set data.folder_repeats = false"
            )
        return repeat_folder

    def _log_hidden(self, path: Path) -> None:
        """Report a skipped hidden file or folder, unless it is the job's own cache or output folder."""
        if not os.path.isdir(path):
            self._left_out.add(_HIDDEN, path)
        elif path.resolve() not in self._excluded_folders:
            note(f"leaving out the folder {path}, which is hidden or is a system folder")


def _scan_folder(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be read: {error.strerror}. Fix its permissions, or move it elsewhere."
        ) from None


def _list_subfolder_names(entries: list[os.DirEntry[str]]) -> list[str]:
    return [entry.name for entry in entries if os.path.isdir(entry)]
