"""Word splitting: from the expanded parts of a word to the words that a command gets."""

import enum
import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell.values import WHITE_SPACE, Fragment, Text


class Quoting(enum.Enum):
    QUOTED = enum.auto()
    #: Written without quotes: it may be a pattern, but is not split.
    BARE = enum.auto()
    #: The result of an unquoted expansion: it is split, and may be a pattern.
    EXPANDED = enum.auto()
    #: Parts two elements of `"${array[@]}"`.
    BOUNDARY = enum.auto()


@dataclass(frozen=True)
class Chunk:
    fragment: Fragment
    quoting: Quoting


def chunks_to_text(chunks: list[Chunk]) -> Text:
    return Text(tuple(chunk.fragment for chunk in chunks))


def split(chunks: list[Chunk], separators: str | None) -> list[list[Chunk]]:
    """`separators` are the characters of IFS, or None if those are unknown."""
    splitter = _Splitter()
    for chunk in chunks:
        fragment = chunk.fragment
        if chunk.quoting is Quoting.BOUNDARY:
            splitter.end_field()
        elif chunk.quoting is not Quoting.EXPANDED or fragment.is_home or fragment.unknown == "undecodable":
            splitter.add(chunk)
        elif fragment.unknown:
            splitter.add(replace(chunk, fragment=replace(fragment, splits=True)))
        elif separators is None:
            splitter.add(replace(chunk, fragment=Fragment("$IFS", fragment.place, "output", splits=True)))
        else:
            splitter.add_split(fragment, separators)
    splitter.end_field()
    return splitter.fields


class _Splitter:
    def __init__(self) -> None:
        self.fields: list[list[Chunk]] = []
        self._field: list[Chunk] = []
        #: White space has ended the last field, so a separator such as a comma makes no empty one.
        self._follows_white_space = False

    def add(self, chunk: Chunk) -> None:
        self._field.append(chunk)

    def end_field(self) -> bool:
        """Whether there was a field that bash keeps."""
        field = self._field
        self._field = []
        if field:
            self.fields.append(field)
        return bool(field) and not chunks_to_text(field).expands_to_nothing

    def add_split(self, fragment: Fragment, separators: str) -> None:
        parts = re.split(f"([{re.escape(separators)}])", fragment.text) if separators else [fragment.text]
        for index, part in enumerate(parts):
            if index % 2 == 0:
                if part:
                    self.add(Chunk(Fragment(part, fragment.place), Quoting.EXPANDED))
            elif part in WHITE_SPACE:
                if self.end_field():
                    self._follows_white_space = True
            else:
                if not self.end_field() and not self._follows_white_space:
                    self.fields.append([Chunk(Fragment("", fragment.place), Quoting.QUOTED)])
                self._follows_white_space = False
