"""Defines `Passage`, the unit of text that the file readers pass to the tokenizer.

A short document is one passage. A long one is cut into several, so that it never has to be in memory whole.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

#: The maximum length of a passage. It is limited because tokenizers use over 100 bytes of memory per byte of text.
PASSAGE_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Passage:
    """A document, or a piece of a long one. An empty passage stands for a record that has no text."""

    text: str
    starts_document: bool = True
    ends_document: bool = True
    #: Whether this passage and the one before must be tokenized as if they were one text.
    continues_previous: bool = False


def cut_into_passages(
    chunks: Iterable[str], *, starts_document: bool = True, ends_document: bool = True
) -> Iterator[Passage]:
    """Yield one text, which arrives in `chunks` of any size, as passages. All but the last are of full length.

    Pass False for `starts_document` or `ends_document` if the text is only a part of a document. At least one passage
    is always yielded, which is empty for an empty text.
    """
    pending = ""
    is_first = True
    for chunk in chunks:
        pending += chunk
        position = 0
        while len(pending) - position > PASSAGE_CHARACTERS:
            yield Passage(
                pending[position : position + PASSAGE_CHARACTERS],
                starts_document=starts_document and is_first,
                ends_document=False,
                continues_previous=not is_first,
            )
            position += PASSAGE_CHARACTERS
            is_first = False
        pending = pending[position:]

    yield Passage(
        pending,
        starts_document=starts_document and is_first,
        ends_document=ends_document,
        continues_previous=not is_first,
    )
