"""Shell text that remembers where it was written, and which parts of it cannot be known."""

from dataclasses import dataclass, replace
from typing import Literal

from xbackend.errors import InputError
from xbackend.findings import Place

#: What the reader refuses beyond. docs/shell-reader.md states them.
MOST_BYTES, MOST_NESTING, MOST_ROUNDS, MOST_CHARACTERS, MOST_WORK = 1_000_000, 40, 1000, 200_000, 100_000


def beyond(place: Place, what: str) -> InputError:
    return InputError(f"{place}: the script is beyond what can be read: {what}. Move the launch to a simpler one.")


@dataclass(frozen=True)
class Piece:
    #: For an unknown piece, how it was written.
    text: str
    place: Place
    unknown: Literal["unset", "output", "placeholder", "branch", "undecodable"] | None = None
    #: The flags that an unknown piece may stand for.
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Text:
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def of(cls, text: object, place: Place) -> "Text":
        return cls((Piece(str(text), place),))

    def __str__(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    def __add__(self, other: "Text") -> "Text":
        return Text(self.pieces + other.pieces)

    @property
    def gap(self) -> Piece | None:
        """Its first unknown piece."""
        return next((piece for piece in self.pieces if piece.unknown), None)

    @property
    def plain(self) -> str | None:
        """What bash makes of it in an empty environment, if that is known."""
        if any(piece.unknown not in (None, "unset") for piece in self.pieces):
            return None
        return "".join(piece.text for piece in self.pieces if not piece.unknown)

    def after(self, count: int) -> "Text":
        """Without its first `count` characters."""
        kept = []
        for piece in self.pieces:
            if count < len(piece.text):
                kept.append(replace(piece, text=piece.text[max(count, 0) :]))
            count -= len(piece.text)
        return Text(tuple(kept))


#: A variable's elements by index or key. A plain variable has only "0".
Variable = dict[str, Text]
