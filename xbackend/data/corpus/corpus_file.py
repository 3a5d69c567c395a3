"""Defines `CorpusFile`, the mutable record of one file in a corpus, and helpers for lists of such records.

Listing a corpus creates one record per file. Each file then gets either a `split` or a `left_out_reason`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from xbackend.data.corpus.file_names import (
    FORMAT_BY_EXTENSION,
    TOKEN_EXTENSIONS,
    Format,
    format_extension,
    strip_extensions,
)
from xbackend.data.split_names import TRAIN, split_named_exactly


@dataclass(eq=False)
class CorpusFile:
    """A file under a path that the job names, and what has been decided about the file so far.

    Records compare and hash by identity, so they can be used in sets and as dictionary keys.
    """

    path: Path
    #: The file's path relative to the job's folder or glob. Rules and messages use this name.
    name: PurePath
    #: The split that the file belongs to, or None while that is undecided.
    split: str | None = None
    #: Whether `split` is training only because no name, list or data set card assigned the file to a split.
    is_training_by_default: bool = False
    #: Why the file is not read, or None if it is read.
    left_out_reason: str | None = None
    #: Why the file's use is unclear, or None if it is clear. An ambiguous file stops the job unless the job names it.
    #: The error message puts this text after the file's name, as in "may be held-out data, or only be named like it".
    ambiguity: str | None = None

    @property
    def is_included(self) -> bool:
        return self.left_out_reason is None

    @property
    def is_token_file(self) -> bool:
        """Whether the file is one half of a pre-tokenized Megatron `.bin`/`.idx` pair."""
        return self.path.suffix in TOKEN_EXTENSIONS

    @property
    def stem(self) -> str:
        """The file's own name without the extensions of its format and compression: `a` for `data/a.jsonl.gz`."""
        return strip_extensions(self.name)

    @property
    def is_named_held_out(self) -> bool:
        """Whether the file or a parent folder is named exactly like a validation or test split, as in `dev/a.txt`."""
        parts = [*self.name.parent.parts, self.stem]
        return any(split_named_exactly(part) not in (None, TRAIN) for part in parts)

    @property
    def format_by_name(self) -> Format | None:
        """The format that the file's extension indicates, or None for an unknown or unsupported extension."""
        return FORMAT_BY_EXTENSION.get(format_extension(self.name))

    @property
    def size(self) -> int:
        """The file's size in bytes. A dangling link or a device counts as empty, and is refused when it is read."""
        if not os.path.isfile(self.path):
            return 0
        return self.path.stat().st_size


def total_size(files: Iterable[CorpusFile]) -> int:
    return sum(file.size for file in files)


def included_files(files: Iterable[CorpusFile]) -> list[CorpusFile]:
    return [file for file in files if file.is_included]


def leave_out(files: Iterable[CorpusFile], reason: str) -> None:
    """Mark the files as not to be read. `xb check` shows `reason` beside their names."""
    for file in files:
        file.left_out_reason = reason


def leave_out_each(reason_by_file: Mapping[CorpusFile, str]) -> None:
    """Like `leave_out`, with a separate reason for each file."""
    for file, reason in reason_by_file.items():
        file.left_out_reason = reason


def train_by_default(files: Iterable[CorpusFile]) -> None:
    """Assign files that have no stated split to training, and set their `is_training_by_default`."""
    for file in files:
        file.split = TRAIN
        file.is_training_by_default = True


def format_file_names(files: Sequence[CorpusFile]) -> str:
    """Abbreviate a list of files for a message: `a.txt` for one, and `a.txt and 2 more` for three."""
    if len(files) == 1:
        return str(files[0].name)
    return f"{files[0].name} and {len(files) - 1:,} more"
