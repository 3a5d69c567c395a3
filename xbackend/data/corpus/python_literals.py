"""Handles records whose text is the `repr` of a Python value, which pandas writes for bytes or lists.

Bytes literals such as `b'hello'` are decoded to the text they contain. Printed lists and dicts in a CSV file are
refused.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from xbackend.data.corpus.passages import Passage, cut_into_passages
from xbackend.errors import InputError
from xbackend.files.text import decode

#: A file is judged by this many passages, so that one literal among other documents stays text.
_PASSAGES_INSPECTED = 16
_MAX_QUOTED_CHARACTERS = 40
#: Matches `b'...'` or `b"..."` around printable ASCII and the escapes that `repr` writes, such as `\n` and `\xc3`.
_BYTES_LITERAL = re.compile(r"""b(['"])(?:(?!\1)[ -\[\]-~]|\\[\\'nrt]|\\x[0-9a-f]{2})*+\1""")
_BYTES_OPENINGS = ("b'", 'b"')
#: JSON has no single quotes, so a column of JSON, which may be meant as text, does not match.
_CONTAINER_OPENINGS = ("['", "{'", "[{'", "[['")


def decode_python_literals(
    passages: Iterator[Passage], path: Path, encoding: str, *, is_csv: bool
) -> Iterator[Passage]:
    """Yield the passages of a file's records, decoded if the file's first documents are all like `b'caf\\xc3\\xa9'`.

    A CSV column of printed lists or dicts raises InputError, as a column of real lists does in other formats.
    """
    first_passages = list(itertools.islice(passages, _PASSAGES_INSPECTED))
    document_starts = [passage for passage in first_passages if passage.starts_document and passage.text]
    passages = itertools.chain(first_passages, passages)

    if is_csv and _are_printed_containers(document_starts):
        example = document_starts[0].text[:_MAX_QUOTED_CHARACTERS]
        raise InputError(
            f"{path}: the text's column holds Python lists or dicts, such as {example!r}. "
            "Join each into one text, or set data.text_key to another column."
        )
    if document_starts and all(_opens_bytes_literal(passage) for passage in document_starts):
        yield from _decode_bytes_literals(passages, path, encoding)
    else:
        yield from passages


def _are_printed_containers(document_starts: list[Passage]) -> bool:
    """Whether the documents that begin with these passages are all printed lists or dicts."""
    has_single_quotes = any(passage.text.startswith(_CONTAINER_OPENINGS) for passage in document_starts)
    return has_single_quotes and all(_is_bracketed(passage) for passage in document_starts)


def _is_bracketed(passage: Passage) -> bool:
    """Whether a document's first passage opens with a bracket and, if it is the whole document, closes with one."""
    closes = passage.text.endswith(("]", "}")) or not passage.ends_document
    return passage.text.startswith(("[", "{")) and closes


def _opens_bytes_literal(passage: Passage) -> bool:
    """Whether a document's first passage is a complete bytes literal, or the start of a long one."""
    if passage.ends_document:
        return _BYTES_LITERAL.fullmatch(passage.text) is not None
    return passage.text.startswith(_BYTES_OPENINGS)


def _decode_bytes_literals(passages: Iterator[Passage], path: Path, encoding: str) -> Iterator[Passage]:
    """Yield the text that each bytes literal stands for. Other documents are yielded unchanged."""
    pieces = []
    for passage in passages:
        pieces.append(passage.text)
        if not passage.ends_document:
            continue
        text = "".join(pieces)
        pieces.clear()
        if _BYTES_LITERAL.fullmatch(text):
            text = decode(ast.literal_eval(text), path, encoding)
        yield from cut_into_passages([text])
