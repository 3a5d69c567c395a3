"""Reading a file as text, and a text file as one document."""

import io
from collections.abc import Iterator
from pathlib import Path

from xbackend.data.corpus.compression import read_chunks
from xbackend.data.corpus.passages import Passage, passages_of
from xbackend.errors import InputError
from xbackend.files.text import decoded_chunks


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text, in chunks that are not empty, with its line ends as they are."""
    line = 1
    for text in decoded_chunks(read_chunks(path), path, encoding):
        # Binary files, and UTF-16 that has no byte-order mark, can be valid UTF-8. Their NULs give them away.
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path}:{line}: this is not {encoding.upper()} text, or has a stray NUL. "
                'Remove the NUL, or set data.encoding to the encoding that the file has, such as "utf-16le".'
            )
        line += text.count("\n")
        yield text


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """As `read_text`, with every kind of line end as a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in read_text(path, encoding):
        yield newlines.decode(text)
    yield newlines.decode("", final=True)


def text_passages(path: Path, encoding: str, part_characters: int | None) -> Iterator[Passage]:
    """`part_characters` is `data.text_part_characters`."""
    if part_characters is None:
        yield from passages_of(read_lines(path, encoding))
        return
    parts = _parts(read_lines(path, encoding), part_characters)
    part = next(parts, "")
    starts = True
    for following in parts:
        yield from passages_of([part], starts=starts, ends=False)
        part = following
        starts = False
    yield from passages_of([part], starts=starts)


def _parts(chunks: Iterator[str], length: int) -> Iterator[str]:
    """Each has `length` characters and the rest of their line, or of that line `length` characters more."""
    held = ""
    while True:
        while len(held) < 2 * length:
            chunk = next(chunks, None)
            if chunk is None:
                break
            held += chunk
        if not held:
            return
        line_end = held.find("\n", length, 2 * length)
        end = 2 * length if line_end < 0 else line_end + 1
        yield held[:end]
        held = held[end:]
