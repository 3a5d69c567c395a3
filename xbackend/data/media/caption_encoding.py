"""Refusing captions whose bytes are text in two encodings. A caption is short, so that happens by chance."""

import codecs
import re
import unicodedata
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.text import decode
from xbackend.job.schema import Data

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
#: A word of the characters that two bytes of GBK, Big5 or EUC-KR come out as, where they happen to be valid UTF-8.
_TWO_BYTE_WORD = re.compile(r"(?<![A-Za-z\x80-\u07ff])[\xa1-\u07ff]+(?![A-Za-z\x80-\u07ff])")
#: Both bytes of those encodings' usual characters are above this.
_BELOW_DOUBLE_BYTES = 0xA0


def stated_encoding(data: Data) -> str | None:
    """None where the job leaves it to be assumed."""
    is_stated = "encoding" in data.model_fields_set or data.file_rules == 1
    return data.encoding if is_stated else None


def decode_captions(content: bytes, path: Path, encoding: str | None) -> str:
    """`encoding` is what `stated_encoding` gives."""
    if content.isascii() or content.startswith(_BYTE_ORDER_MARKS):
        return decode(content, path, encoding or "utf-8")
    if encoding is None:
        text = decode(content, path, "utf-8")
        if _may_be_chance(text) and (looks_garbled(text) or _is_only_accents(text)):
            raise InputError(
                f"{path} reads as {text.strip()[:40]!r} in UTF-8, and may be in another encoding. Set data.encoding to "
                'the one that it has, such as "gbk", or "utf-8" if that reading is right.'
            )
        return text
    try:
        as_utf_8 = decode(content, path)
    except InputError:
        return decode(content, path, encoding)
    try:
        text = decode(content, path, encoding)
    except InputError:
        raise _is_utf_8(path, as_utf_8, encoding) from None
    has_double_bytes = len(text) < len(content)
    if text == as_utf_8 or (has_double_bytes and _may_be_chance(as_utf_8)):
        return text
    raise _is_utf_8(path, as_utf_8, encoding)


def _is_utf_8(path: Path, text: str, encoding: str) -> InputError:
    return InputError(
        f'{path} is valid UTF-8, {text.strip()[:40]!r}, but data.encoding is "{encoding}". Save all captions as UTF-8 '
        "and leave that key out, or save this file as UTF-8 with a byte-order mark."
    )


def _is_double_bytes(word: str) -> bool:
    return all(byte > _BELOW_DOUBLE_BYTES for byte in word.encode())


def _may_be_chance(text: str) -> bool:
    """Whether all of it that is not ASCII could be GBK or its like, read as UTF-8."""
    words = _TWO_BYTE_WORD.findall(text)
    return all(map(_is_double_bytes, words)) and _TWO_BYTE_WORD.sub("", text).isascii()


def _alphabets(word: str) -> set[str]:
    letters = [letter for letter in word if unicodedata.category(letter)[0] in "LMC"]
    return {unicodedata.name(letter, "UNASSIGNED").split()[0] for letter in letters} - {"COMBINING"}


def _is_only_accents(text: str) -> bool:
    """Whether it is Latin without one plain letter. 猫 in GBK is valid UTF-8 for è."""
    return not re.search("[A-Za-z]", text) and "LATIN" in _alphabets(text)


def looks_garbled(caption: str) -> bool:
    """Whether it has a word that mixes alphabets as no language does. 山水 in GBK is valid UTF-8 for such a word."""
    return any(_is_double_bytes(word) and len(_alphabets(word)) > 1 for word in _TWO_BYTE_WORD.findall(caption))
