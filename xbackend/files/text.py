"""Decode the bytes of a user's file. A byte-order mark determines the encoding, and otherwise the caller's does."""

import codecs
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from xbackend.errors import InputError

_MULTIBYTE_ENCODINGS = ("gbk", "gb18030", "big5", "euc-kr", "euc-jp", "shift_jis", "utf-16le", "utf-16be")
#: Short text in a multibyte encoding such as GBK can be valid UTF-8 by chance. A file counts as UTF-8 only if its
#: distinct characters have more continuation bytes than this. An accented letter has one, and a Chinese character two.
_MAX_CHANCE_CONTINUATION_BYTES = 3


def is_encoding(label: str) -> bool:
    """Return whether the label, such as "gbk" or "Latin1", names an encoding."""
    return webencodings.lookup(label) is not None


def decode(content: bytes, source: Path | str, encoding: str | None = None) -> str:
    """Return the text of `content`. Raises InputError, naming `source` and the line, for bytes that do not decode.

    `encoding` is the job's `data.encoding`. Pass None for a file to which that key does not apply, to read UTF-8.
    """
    text: str
    try:
        text, _ = webencodings.decode(content, encoding or "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = 1 + _count_lines_before(error)
        raise make_decode_error(f"{source}:{line}", error.encoding, has_key=encoding is not None) from None
    return text


def decode_chunks(chunks: Iterable[bytes], source: Path | str, encoding: str) -> Iterator[str]:
    """Decode a file of any size chunk by chunk, as `decode` does at once. No yielded text is empty."""
    decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
    line = 1
    must_rule_out_utf8 = webencodings.lookup(encoding).name != "utf-8"

    # The one empty chunk, at the end, tells the decoder that no more bytes follow.
    for chunk in itertools.chain(filter(None, chunks), [b""]):
        if must_rule_out_utf8 and not chunk.isascii():
            _require_not_utf8(chunk, source, encoding)
            must_rule_out_utf8 = False

        try:
            text: str = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += _count_lines_before(error)
            raise make_decode_error(f"{source}:{line}", error.encoding) from None

        line += text.count("\n")
        if text:
            yield text


def _count_lines_before(error: UnicodeDecodeError) -> int:
    return error.object.count(b"\n", 0, error.start)


def _require_not_utf8(chunk: bytes, source: Path | str, encoding: str) -> None:
    """Raise InputError if `chunk`, a file's first with non-ASCII bytes, is UTF-8 although `encoding` is not.

    Most encodings would decode UTF-8 bytes without an error, and silently produce garbage.
    """
    if chunk.startswith(codecs.BOM_UTF8):
        return
    # An incremental decoder accepts a chunk that ends inside a character.
    utf8_decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        characters = set(utf8_decoder.decode(chunk))
    except UnicodeDecodeError:
        return

    continuation_bytes = sum(len(character.encode()) - 1 for character in characters)
    is_multibyte = webencodings.lookup(encoding).name in _MULTIBYTE_ENCODINGS
    if is_multibyte and continuation_bytes <= _MAX_CHANCE_CONTINUATION_BYTES:
        return
    if continuation_bytes:
        raise InputError(
            f'{source} is valid UTF-8, but data.encoding is "{encoding}", which would garble it. '
            "Convert all the files to one encoding, or save this one with a byte-order mark."
        )


def make_decode_error(location: str, encoding: str, *, has_key: bool = True) -> InputError:
    """Return the error for a file that is not text in `encoding`.

    `location` is the file's name, optionally with a line: `a.txt:3`. Pass `has_key=False` if the job key
    `data.encoding` does not apply to the file, so that the message does not recommend it.
    """
    advice = "Save the file as UTF-8"
    if has_key:
        advice += ", or set data.encoding to the encoding that it has"
    if has_key and encoding == "utf-8":
        advice += ', such as "gbk"'
    return InputError(f"{location}: this is not {encoding.upper()} text. {advice}.")
