"""What a listing gives: rows that name a file each, and an account of all else that was there."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from xbackend.errors import InputError

WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_EXAMPLES = 3
#: A word of the characters that two bytes of GBK, Big5 or EUC-KR come out as, where they happen to be valid UTF-8.
_TWO_BYTE_WORD = re.compile(r"(?<![A-Za-z\x80-\u07ff])[\xa1-\u07ff]{2,}(?![A-Za-z\x80-\u07ff])")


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

    def count(self) -> int:
        return len({file for files in self._files.values() for file in files})

    def lines(self) -> list[str]:
        return [kind.replace("{}", _some(list(files)), 1) for kind, files in self._files.items() if files]


def _some(files: list[str]) -> str:
    more = ", ..." if len(files) > _EXAMPLES else ""
    return f"{len(files):,} file(s) ({', '.join(files[:_EXAMPLES])}{more})"


def as_captions(place: str, value: object) -> tuple[str, ...]:
    entries: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise InputError(f"{place}: a caption must be text or a list of texts, not {value!r}.")
    return tuple(filter(None, (entry.replace("\r\n", "\n").strip() for entry in entries)))


def looks_garbled(caption: str) -> bool:
    """Whether it has a word that mixes alphabets as no language does. 山水 in GBK is valid UTF-8 for such a word."""
    for word in _TWO_BYTE_WORD.findall(caption):
        letters = [letter for letter in word if unicodedata.category(letter)[0] in "LMC"]
        alphabets = {unicodedata.name(letter, "UNASSIGNED").split()[0] for letter in letters} - {"COMBINING"}
        is_in_those_encodings = all(byte > 0xA0 for byte in word.encode())
        if is_in_those_encodings and len(alphabets) > 1:
            return True
    return False
