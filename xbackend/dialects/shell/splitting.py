"""Word splitting: from the expanded parts of a word to the words that a command gets."""

import enum
import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell.values import WHITE_SPACE, Piece, Text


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
    piece: Piece
    quoting: Quoting


def text_of(chunks: list[Chunk]) -> Text:
    return Text(tuple(chunk.piece for chunk in chunks))


def split(chunks: list[Chunk], separators: str | None) -> list[list[Chunk]]:
    """`separators` are the characters of IFS, or None if those are unknown."""
    splitter = _Splitter()
    for chunk in chunks:
        piece = chunk.piece
        if chunk.quoting is Quoting.BOUNDARY:
            splitter.end_field()
        elif chunk.quoting is not Quoting.EXPANDED or piece.is_home or piece.unknown == "undecodable":
            splitter.add(chunk)
        elif piece.unknown:
            splitter.add(replace(chunk, piece=replace(piece, splits=True)))
        elif separators is None:
            splitter.add(replace(chunk, piece=Piece("$IFS", piece.place, "output", splits=True)))
        else:
            splitter.add_split(piece, separators)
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
        return bool(field) and not text_of(field).vanishes

    def add_split(self, piece: Piece, separators: str) -> None:
        parts = re.split(f"([{re.escape(separators)}])", piece.text) if separators else [piece.text]
        for index, part in enumerate(parts):
            if index % 2 == 0:
                if part:
                    self.add(Chunk(Piece(part, piece.place), Quoting.EXPANDED))
            elif part in WHITE_SPACE:
                if self.end_field():
                    self._follows_white_space = True
            else:
                if not self.end_field() and not self._follows_white_space:
                    self.fields.append([Chunk(Piece("", piece.place), Quoting.QUOTED)])
                self._follows_white_space = False
