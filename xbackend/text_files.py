"""Turning the bytes of a user's file into text. A byte-order mark decides, and else the encoding that was named."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from xbackend.errors import InputError


def is_encoding(label: str) -> bool:
    return webencodings.lookup(label) is not None


def decode(content: bytes, source: Path | str, encoding: str | None = None) -> str:
    """Raises InputError, naming `source` and the line, for bytes that are no text in the encoding.

    `encoding` is the job's `data.encoding`. Leave it out for a file that this key does not govern, which is UTF-8.
    """
    try:
        text: str = webencodings.decode(content, encoding or "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise undecodable(f"{source}:{line}", error.encoding, has_key=encoding is not None) from None
    return text


def decoded_chunks(chunks: Iterable[bytes], source: Path | str, encoding: str) -> Iterator[str]:
    """As `decode`, for a file of any size. No chunk that it gives is empty."""
    decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
    line = 1
    for chunk in itertools.chain(filter(None, chunks), [b""]):
        try:
            text: str = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise undecodable(f"{source}:{line}", error.encoding) from None
        line += text.count("\n")
        if text:
            yield text


def undecodable(place: str, encoding: str, *, has_key: bool = True) -> InputError:
    """The error for a file that is not text in `encoding`. `has_key` says whether `data.encoding` governs the file."""
    advice = "Save the file as UTF-8"
    if has_key:
        advice += ', or set data.encoding to the encoding that it has, such as "gbk"'
    return InputError(f"{place}: this is not {encoding.upper()} text. {advice}.")
