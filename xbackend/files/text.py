"""Turning the bytes of a user's file into text. A byte-order mark decides, and else the encoding that was named."""

import codecs
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from xbackend.errors import InputError

_MULTIBYTE_ENCODINGS = ("gbk", "gb18030", "big5", "euc-kr", "euc-jp", "shift_jis", "utf-16le", "utf-16be")
#: Text in one of those is valid UTF-8 by chance for up to three different letters, or one Chinese character.
_UTF8_BY_CHANCE = 3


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
    may_be_utf8 = webencodings.lookup(encoding).name != "utf-8"
    for chunk in itertools.chain(filter(None, chunks), [b""]):
        if may_be_utf8 and not chunk.isascii():
            _refuse_utf8(chunk, source, encoding)
            may_be_utf8 = False
        try:
            text: str = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise undecodable(f"{source}:{line}", error.encoding) from None
        line += text.count("\n")
        if text:
            yield text


def _refuse_utf8(chunk: bytes, source: Path | str, encoding: str) -> None:
    """Most encodings take UTF-8's bytes without complaint, and garble them. `chunk` is the first that is not ASCII."""
    if chunk.startswith(codecs.BOM_UTF8):
        return
    try:
        characters = set(codecs.getincrementaldecoder("utf-8")().decode(chunk))
    except UnicodeDecodeError:
        return
    by_chance = _UTF8_BY_CHANCE if webencodings.lookup(encoding).name in _MULTIBYTE_ENCODINGS else 0
    if sum(len(character.encode()) - 1 for character in characters) > by_chance:
        raise InputError(
            f'{source} is valid UTF-8, but data.encoding is "{encoding}", which would garble it. '
            "Convert all the files to one encoding, or save this one with a byte-order mark."
        )


def undecodable(place: str, encoding: str, *, has_key: bool = True) -> InputError:
    """The error for a file that is not text in `encoding`. `has_key` says whether `data.encoding` governs the file."""
    advice = "Save the file as UTF-8"
    if has_key:
        advice += ", or set data.encoding to the encoding that it has"
    if has_key and encoding == "utf-8":
        advice += ', such as "gbk"'
    return InputError(f"{place}: this is not {encoding.upper()} text. {advice}.")
