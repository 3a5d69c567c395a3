"""Going through a folder of images and videos, with an account of what is passed over."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.folder_names import Concept, concept_of, is_held_out, is_numbered
from xbackend.data.media.formats import CAPTION_ENDINGS, MEDIA_ENDINGS
from xbackend.data.media.rows import Tally
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

#: Where operating systems and file servers keep thumbnails and what was deleted.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle", "lost+found", "System Volume Information")
_NEEDED_ENDINGS = (*MEDIA_ENDINGS, *CAPTION_ENDINGS, ".csv", ".json", ".jsonl", "")

_HIDDEN = "leaving out {} that are hidden, or a system's own"
_BELOW = "leaving out {} in subfolders, as data.subfolders is false"


@dataclass(frozen=True, slots=True)
class Found:
    file: Path
    #: Of the nearest folder above it that is named as one.
    concept: Concept | None = None
    is_held_out: bool = False


class Walker:
    def __init__(self, data: Data, ours: set[Path], left_out: Tally) -> None:
        """The folders in `ours` hold no data of the user's."""
        self._data = data
        self._ours = ours
        self._left_out = left_out

    def files(self, root: Path, *, counts_own_name: bool) -> list[Found]:
        """In the order of their names, through links too, and each folder once."""
        concept = None
        named = Path(os.path.abspath(root))
        if counts_own_name and is_numbered(named.name):
            siblings = _subfolders(_entries(named.parent)) if os.access(named.parent, os.R_OK) else []
            concept = self._concept(named, siblings)
        return list(self._walk(Found(root, concept), seen=self._ours | {root.resolve()}))

    def _walk(self, folder: Found, seen: set[Path], is_below: bool = False) -> Iterator[Found]:
        entries = _entries(folder.file)
        siblings = _subfolders(entries)
        numbered = list(filter(is_numbered, siblings))
        reads_splits = self._data.named_splits and self._data.file_rules > 1
        for entry in entries:
            path = folder.file / entry.name
            if entry.name.startswith(".") or (entry.name in _SYSTEM_FOLDERS and self._data.file_rules > 1):
                self._count_hidden(path)
            elif not os.path.isdir(entry):
                if is_below and not self._data.subfolders:
                    self._left_out.add(_BELOW, path)
                    continue
                if not folder.is_held_out and path.suffix.lower() in _NEEDED_ENDINGS and self._data.file_rules > 1:
                    refuse_dangling(path)
                yield Found(path, folder.concept, folder.is_held_out)
            elif path.resolve() not in seen:
                seen.add(path.resolve())
                held_out = folder.is_held_out or (reads_splits and is_held_out(entry.name, siblings))
                is_used = self._data.subfolders and not held_out
                if not is_used and not os.access(path, os.R_OK):
                    note(f"leaving out the folder {path}, which cannot be read")
                    continue
                concept = self._concept(path, numbered) if is_used else None
                yield from self._walk(Found(path, concept or folder.concept, held_out), seen, is_below=True)

    def _concept(self, folder: Path, siblings: list[str]) -> Concept | None:
        if not self._data.folder_repeats or not is_numbered(folder.name):
            return None
        concept = concept_of(folder, siblings)
        if concept and concept.repeats > 1:
            note(f"{folder} repeats {concept.repeats} times, as its name says. data.folder_repeats = false stops that")
        return concept

    def _count_hidden(self, path: Path) -> None:
        if not os.path.isdir(path):
            self._left_out.add(_HIDDEN, path)
        elif path.resolve() not in self._ours:
            note(f"leaving out the folder {path}, which is hidden, or a system's own")


def refuse_dangling(path: Path | str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise InputError(f"{path} is a link to {os.readlink(path)}, which is not there. Mend or remove the link.")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}. Allow reading it, or move it away.") from None


def _subfolders(entries: list[os.DirEntry[str]]) -> list[str]:
    return [entry.name for entry in entries if os.path.isdir(entry)]
