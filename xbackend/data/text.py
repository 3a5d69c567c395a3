"""Reading documents from text and JSON Lines files, plain or gzipped."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from xbackend.errors import InputError, suggest
from xbackend.text_files import encoding_of

TEXT_ENDINGS = (".txt", ".text", ".md")
JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
#: A longer text file is tokenized in parts, which bounds the tokenizer's memory.
_PART_CHARACTERS = 1 << 23
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Passage:
    """A document, or a part of a long one."""

    text: str
    starts: bool = True
    ends: bool = True


def ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_passages(path: Path, text_key: str) -> Iterator[Passage]:
    """A text file is one document. JSON Lines has one per line."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            encoding = encoding_of(raw.read(2))
            raw.seek(0)
            # Bad bytes are let through, so that the message can name their line.
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            yield from _json_lines(path, file, text_key) if ending(path) in JSON_ENDINGS else _plain(path, file)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _require_text(path: Path, text: str, first_line: int) -> None:
    bad = _UNDECODED.search(text)
    if bad:
        line = first_line + text.count("\n", 0, bad.start())
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Convert the file to UTF-8, with iconv for example.")
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise InputError(f"{path}:{line}: this is not UTF-8 text, or has a stray NUL. Convert it, or remove the NUL.")


def _plain(path: Path, file: TextIO) -> Iterator[Passage]:
    def read() -> str:
        return file.read(_PART_CHARACTERS) + file.readline(_PART_CHARACTERS)

    line, starts, text = 1, True, read()
    while text:
        _require_text(path, text, line)
        following = read()
        yield Passage(text, starts, ends=not following)
        line, starts, text = line + text.count("\n"), False, following


def _json_lines(path: Path, file: TextIO, text_key: str) -> Iterator[Passage]:
    for number, line in enumerate(file, 1):
        # Files that were joined with cat keep a byte-order mark each.
        line = line.strip().removeprefix("\ufeff")
        if not line:
            continue
        _require_text(path, line, number)
        try:
            record = json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}:{number}: not JSON ({error}). Put one whole object on each line.") from None
        if not isinstance(record, dict):
            raise InputError(f'{path}:{number}: expected one object per line, like {{"{text_key}": "..."}}.')
        if text_key not in record:
            raise InputError(f"{path}:{number}: no key {text_key!r}. Set data.text_key. {suggest(text_key, record)}")
        if not isinstance(text := record[text_key], str):
            raise InputError(f"{path}:{number}: {text_key!r} is {json.dumps(text)[:40]}, but must be text.")
        if text:
            # JSON can escape half of a surrogate pair, which no tokenizer takes.
            yield Passage(
                text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
