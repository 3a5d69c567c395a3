"""The text that a reader hands on. A long document comes in several passages, so that none need be held whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

#: The tokenizer is given about this much of a document at a time. It needs well over 100 bytes for each byte.
PASSAGE_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Passage:
    """A document, or a stretch of a long one. An empty passage is a record that has no text."""

    text: str
    starts: bool = True
    ends: bool = True
    #: Whether its tokens are to go on from those of the passage before, as if the two were one text.
    continues: bool = False


def passages_of(pieces: Iterable[str], *, starts: bool = True, ends: bool = True) -> Iterator[Passage]:
    """One text, which arrives in `pieces` of any size. Every passage but the last is of full length."""
    held = ""
    continues = False
    for piece in pieces:
        held += piece
        position = 0
        while len(held) - position > PASSAGE_CHARACTERS:
            text = held[position : position + PASSAGE_CHARACTERS]
            yield Passage(text, starts=starts and not continues, ends=False, continues=continues)
            position += PASSAGE_CHARACTERS
            continues = True
        held = held[position:]
    yield Passage(held, starts=starts and not continues, ends=ends, continues=continues)
