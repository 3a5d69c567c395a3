"""Word splitting: divides an expanded word into fields at the characters of IFS.

With `X="b c"`, the word `a$X"d e"` has the chunks `a` (BARE), `b c` (EXPANDED) and `d e` (QUOTED). Only the EXPANDED
chunk is split, so the fields are `ab` and `cd e`.
"""

import enum
import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell.values import WHITE_SPACE, Fragment, SymbolicText
from xbackend.job.findings import SourceLocation


class Quoting(enum.Enum):
    """How a chunk was written, which decides whether it is split and whether it is a pattern."""

    #: Written in quotes: it is not split, and is never a glob pattern.
    QUOTED = enum.auto()
    #: Written without quotes: it may be a pattern, but is not split.
    BARE = enum.auto()
    #: The result of an unquoted expansion: it is split, and may be a pattern.
    EXPANDED = enum.auto()
    #: An empty chunk that separates two elements of `"${array[@]}"`.
    BOUNDARY = enum.auto()


@dataclass(frozen=True)
class Chunk:
    """A fragment of an expanded word, with its quoting."""

    fragment: Fragment
    quoting: Quoting


def chunks_to_text(chunks: list[Chunk]) -> SymbolicText:
    return SymbolicText(tuple(chunk.fragment for chunk in chunks))


def text_to_chunks(text: SymbolicText, location: SourceLocation, *, quoted: bool) -> list[Chunk]:
    """Return the result of an expansion as chunks. Between quotes it makes a word even if it is empty."""
    if quoted:
        return [Chunk(fragment, Quoting.QUOTED) for fragment in (Fragment("", location), *text.fragments)]
    return [Chunk(fragment, Quoting.EXPANDED) for fragment in text.fragments]


def split_fields(chunks: list[Chunk], separators: str | None) -> list[list[Chunk]]:
    """Split the unquoted expansions among the chunks at `separators`, the characters of IFS.

    Where IFS is unknown, `separators` is None, and each such expansion becomes an unknown number of words.
    """
    splitter = _Splitter()
    for chunk in chunks:
        fragment = chunk.fragment
        if chunk.quoting is Quoting.BOUNDARY:
            splitter.end_field()
        elif (
            chunk.quoting is not Quoting.EXPANDED or fragment.is_home_folder or fragment.unknown_reason == "undecodable"
        ):
            splitter.add(chunk)
        elif fragment.unknown_reason:
            splitter.add(replace(chunk, fragment=replace(fragment, may_split=True)))
        elif separators is None:
            splitter.add(replace(chunk, fragment=Fragment("$IFS", fragment.location, "output", may_split=True)))
        else:
            splitter.add_split(fragment, separators)
    splitter.end_field()
    return splitter.fields


class _Splitter:
    """Collects chunks into fields."""

    def __init__(self) -> None:
        self.fields: list[list[Chunk]] = []
        self._field: list[Chunk] = []
        #: White space has ended the last field, so a separator such as a comma makes no empty one.
        self._follows_white_space = False

    def add(self, chunk: Chunk) -> None:
        self._field.append(chunk)

    def end_field(self) -> bool:
        """End the current field, and return whether it was one that bash keeps."""
        field = self._field
        self._field = []
        if field:
            self.fields.append(field)
        return bool(field) and not chunks_to_text(field).expands_to_nothing

    def add_split(self, fragment: Fragment, separators: str) -> None:
        """Add known text, and end a field at each separator in it."""
        parts = [fragment.text]
        if separators:
            parts = re.split(f"([{re.escape(separators)}])", fragment.text)

        for index, part in enumerate(parts):
            is_separator = index % 2 == 1
            if is_separator:
                self._separate(part, fragment.location)
            elif part:
                self.add(Chunk(Fragment(part, fragment.location), Quoting.EXPANDED))

    def _separate(self, separator: str, location: SourceLocation) -> None:
        """End a field. Runs of white space count as one separator, but two commas enclose an empty field."""
        has_ended_field = self.end_field()
        if separator in WHITE_SPACE:
            if has_ended_field:
                self._follows_white_space = True
            return

        if not has_ended_field and not self._follows_white_space:
            self.fields.append([Chunk(Fragment("", location), Quoting.QUOTED)])
        self._follows_white_space = False
