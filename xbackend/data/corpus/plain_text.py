"""Streams the decoded text of a possibly compressed file, and reads a plain text file as one document."""

import io
from collections.abc import Iterator
from pathlib import Path

from xbackend.data.corpus.compression import read_chunks
from xbackend.data.corpus.passages import Passage, cut_into_passages
from xbackend.errors import InputError
from xbackend.files.text import decode_chunks


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """Yield the file's text in chunks that are not empty, with its line ends as they are.

    Raises InputError if the file does not decode, or contains a NUL character.
    """
    line = 1
    for text in decode_chunks(read_chunks(path), path, encoding):
        # Binary files, and UTF-16 that has no byte-order mark, can be valid UTF-8, but they contain NUL bytes.
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path}:{line}: this is not {encoding.upper()} text, or has a stray NUL. "
                'Remove the NUL, or set data.encoding to the encoding that the file has, such as "utf-16le".'
            )
        line += text.count("\n")
        yield text


def read_text_with_line_feeds(path: Path, encoding: str) -> Iterator[str]:
    """Yield the file's text in chunks, with each CRLF and CR turned into a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in read_text(path, encoding):
        yield newlines.decode(text)
    yield newlines.decode("", final=True)


def read_text_passages(path: Path, encoding: str, part_characters: int | None) -> Iterator[Passage]:
    """Yield a text file as one document.

    With `part_characters`, the document is cut at line ends into parts of about that length, and each part is
    tokenized by itself.
    """
    chunks = read_text_with_line_feeds(path, encoding)
    if part_characters is None:
        yield from cut_into_passages(chunks)
        return

    # A part is known to be the last only once no other follows, so each is yielded one step late.
    parts = _cut_at_line_ends(chunks, part_characters)
    part = next(parts, "")
    is_first = True
    for next_part in parts:
        yield from cut_into_passages([part], starts_document=is_first, ends_document=False)
        part = next_part
        is_first = False
    yield from cut_into_passages([part], starts_document=is_first)


def _cut_at_line_ends(chunks: Iterator[str], length: int) -> Iterator[str]:
    """Yield parts of `length` characters plus the rest of their last line, but of at most twice `length` in all."""
    max_length = 2 * length
    pending = ""
    while True:
        while len(pending) < max_length:
            chunk = next(chunks, None)
            if chunk is None:
                break
            pending += chunk
        if not pending:
            return

        line_end = pending.find("\n", length, max_length)
        end = max_length if line_end < 0 else line_end + 1
        yield pending[:end]
        pending = pending[end:]
