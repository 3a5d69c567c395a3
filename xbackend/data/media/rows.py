"""What a listing gives: rows that name a file each, and an account of all else that was there."""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_EXAMPLES = 3


class BadRow(Exception):
    """A row cannot be used, though the others may. The message says why."""


class Captioned(Enum):
    """How a file came by its caption."""

    #: A manifest or a list has it, or it is named like `cat.jpg.txt`.
    BY_NAME = auto()
    #: Named like `cat.txt`, and so for `cat.png` as much as for `cat.jpg`.
    BY_STEM = auto()
    #: It was found in a folder, and has no caption of its own.
    NOT = auto()


@dataclass(frozen=True, slots=True)
class Row:
    file: str
    #: Each makes a sample.
    captions: tuple[str, ...] = ()
    #: The manifest and line that name it.
    place: str | None = None
    #: The first frame, where that is not the video's own.
    image: str | None = None
    #: The part of the video to use, in its own frames.
    span: tuple[int, int | None] = (0, None)
    #: Why it cannot be used, if that is known already.
    problem: str | None = None
    #: As its folder's name asks.
    repeats: int = 1
    #: Its manifest gives it to validation or testing.
    is_held_out: bool = False
    #: The part to use, where the manifest gives it in time. It becomes `span` once the file is probed.
    seconds: tuple[float, float | None] | None = None
    #: The left, top, right and bottom of the part to use, in pixels.
    crop: tuple[int, int, int, int] | None = None
    captioned: Captioned = Captioned.BY_NAME


class Tally:
    """Files that have something in common, to be reported in one line per kind."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, kind: str, file: object) -> None:
        """`kind` is a sentence with `{}` where the count and some examples go."""
        self._files[kind][str(file)] = None

    def forget(self, files: set[str]) -> None:
        for kind, own in self._files.items():
            self._files[kind] = {file: None for file in own if file not in files}

    def reasons(self) -> dict[str, str]:
        """By file."""
        return {file: kind.replace("{}", "files", 1) for kind, files in self._files.items() for file in files}

    def lines(self) -> list[str]:
        return [kind.replace("{}", _some(list(files)), 1) for kind, files in self._files.items() if files]


def _some(files: list[str]) -> str:
    more = ", ..." if len(files) > _EXAMPLES else ""
    return f"{len(files):,} file(s) ({', '.join(files[:_EXAMPLES])}{more})"


def as_captions(value: object) -> tuple[str, ...]:
    """Raises BadRow for what is not text."""
    entries: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise BadRow(f"a caption must be text or a list of texts, not {value!r:.80}")
    return tuple(filter(None, (entry.replace("\r\n", "\n").strip() for entry in entries)))
