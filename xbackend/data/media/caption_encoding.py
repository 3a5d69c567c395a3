"""Decodes caption files, and raises an error where the wrong encoding would silently garble them.

A caption is short, so a few characters in a double-byte encoding (GBK, Big5 or EUC-KR) are often valid UTF-8 by chance.
For example, 猫 in GBK has the same bytes as è in UTF-8.
"""

import codecs
import re
import unicodedata
from pathlib import Path

from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.errors import InputError
from xbackend.files.text import decode
from xbackend.job.schema import Data

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
#: Matches a whole word of characters that take two bytes in UTF-8, as misread GBK, Big5 or EUC-KR text does.
_TWO_BYTE_WORD = re.compile(r"(?<![A-Za-z\x80-\u07ff])[\xa1-\u07ff]+(?![A-Za-z\x80-\u07ff])")
#: Both bytes of the usual characters in those encodings are at least this.
_LOWEST_DOUBLE_BYTE = 0xA1
_QUOTED_CHARACTERS = 40


def get_explicit_encoding(data: Data) -> str | None:
    """Return `data.encoding`, or None if the job does not set it. The legacy rules treat the default as set."""
    if "encoding" in data.model_fields_set or uses_legacy_rules(data):
        return data.encoding
    return None


def decode_captions(content: bytes, path: Path, encoding: str | None) -> str:
    """Return the text of the file `path`, whose bytes are `content`. `encoding` is None if the job states none."""
    if content.isascii() or content.startswith(_BYTE_ORDER_MARKS):
        return decode(content, path, encoding or "utf-8")
    if encoding is None:
        return _decode_assuming_utf_8(content, path)
    return _decode_with_explicit_encoding(content, path, encoding)


def looks_garbled(caption: str) -> bool:
    """Return whether a word mixes alphabets as no language does. 山水 in GBK is valid UTF-8 for such a word."""
    words = filter(_could_be_double_bytes, _TWO_BYTE_WORD.findall(caption))
    return any(len(_find_scripts(word)) > 1 for word in words)


def _decode_assuming_utf_8(content: bytes, path: Path) -> str:
    """Decode `content` as UTF-8. Raises InputError if the result looks like misread double-byte text."""
    text = decode(content, path, "utf-8")
    if _may_be_utf_8_by_chance(text) and (looks_garbled(text) or _has_only_accented_letters(text)):
        raise InputError(
            f"{path} reads as {_quote_excerpt(text)} in UTF-8, and may be in another encoding. Set data.encoding to "
            'the one that it has, such as "gbk", or "utf-8" if that reading is right.'
        )
    return text


def _decode_with_explicit_encoding(content: bytes, path: Path, encoding: str) -> str:
    """Decode `content` in the job's `encoding`, or raise InputError if the file is evidently in UTF-8 instead.

    Bytes that are also valid UTF-8 are accepted only if both decodings agree, or if they could be double-byte text that
    is valid UTF-8 by chance.
    """
    try:
        in_utf_8 = decode(content, path)
    except InputError:
        return decode(content, path, encoding)

    mismatch_error = InputError(
        f'{path} is valid UTF-8, {_quote_excerpt(in_utf_8)}, but data.encoding is "{encoding}". '
        "Save all captions as UTF-8 and leave that key out, or save this file as UTF-8 with a byte-order mark."
    )
    try:
        in_job_encoding = decode(content, path, encoding)
    except InputError:
        raise mismatch_error from None

    if in_job_encoding == in_utf_8:
        return in_job_encoding
    has_double_bytes = len(in_job_encoding) < len(content)
    if has_double_bytes and _may_be_utf_8_by_chance(in_utf_8):
        return in_job_encoding
    raise mismatch_error


def _quote_excerpt(text: str) -> str:
    return repr(text.strip()[:_QUOTED_CHARACTERS])


def _could_be_double_bytes(word: str) -> bool:
    """Return whether all UTF-8 bytes of `word` are in the range that common GBK, Big5 and EUC-KR characters use."""
    return all(byte >= _LOWEST_DOUBLE_BYTE for byte in word.encode())


def _may_be_utf_8_by_chance(text: str) -> bool:
    """Return whether all of `text` that is not ASCII could be GBK or its like, read as UTF-8."""
    words = _TWO_BYTE_WORD.findall(text)
    rest = _TWO_BYTE_WORD.sub("", text)
    return rest.isascii() and all(map(_could_be_double_bytes, words))


def _find_scripts(text: str) -> set[str]:
    """Return the scripts of the letters in `text`, by the first word of their Unicode names, such as LATIN."""
    alphabets = set()
    for character in text:
        # Letters, marks, and control or unassigned characters count. Digits and punctuation belong to no script.
        if unicodedata.category(character)[0] in "LMC":
            name = unicodedata.name(character, "UNASSIGNED")
            alphabets.add(name.split()[0])
    return alphabets - {"COMBINING"}


def _has_only_accented_letters(text: str) -> bool:
    """Return whether `text` has Latin letters, but none from A to Z. 猫 in GBK is valid UTF-8 for è."""
    return not re.search("[A-Za-z]", text) and "LATIN" in _find_scripts(text)
