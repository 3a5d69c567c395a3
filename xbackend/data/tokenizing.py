"""Tokenizing text once, into token files that are named by the text's content and the tokenizer."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from numpy.typing import NDArray

from xbackend.data.cache import name_of
from xbackend.data.indexed import token_files, write_tokens
from xbackend.data.text import JSON_ENDINGS, Passage, ending, read_passages
from xbackend.data.tokenizer import Tokenizer
from xbackend.errors import InputError
from xbackend.messages import note

#: Part of every name. Raise it when the same text and tokenizer would give other tokens.
_VERSION = 1
_BATCH_CHARACTERS = 1 << 21
#: From this size on, a file's digest is remembered until its size or times change.
_REMEMBERED_BYTES = 1 << 26
_REPORT_SECONDS = 10


def tokenized(files: Sequence[Path], tokenizer: Tokenizer, text_key: str, cache: Path) -> Path:
    """The prefix of the token files for `files`. Of several processes that ask at once, one makes them."""
    try:
        folder = cache / "tokens"
        folder.mkdir(parents=True, exist_ok=True)
        contents = [(_digest(file, folder), ending(file) in JSON_ENDINGS and text_key) for file in files]
        prefix = folder / name_of(_VERSION, tokenizer.fingerprint, contents)
        tokens, index = token_files(prefix)
        if not (tokens.exists() and index.exists()):
            with FileLock(f"{prefix}.lock"):
                if not (tokens.exists() and index.exists()):
                    _write(prefix, files, tokenizer, text_key)
    except OSError as error:
        raise InputError(
            f"cannot tokenize into {cache}: {error}. If that folder is the trouble, set data.cache to another."
        ) from None
    return prefix


def _digest(file: Path, folder: Path) -> str:
    status = file.stat()
    memo = folder / f"{name_of(str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)}.sha256"
    if memo.exists() and len(known := memo.read_text()) == 64:
        return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if status.st_size >= _REMEMBERED_BYTES:
        memo.write_text(digest)
    return digest


def _write(prefix: Path, files: Sequence[Path], tokenizer: Tokenizer, text_key: str) -> None:
    note(f"tokenizing {files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else ""))
    tokens, index = token_files(prefix)
    index.unlink(missing_ok=True)
    passages = (passage for file in files for passage in read_passages(file, text_key))
    try:
        write_tokens(prefix, _encode(passages, tokenizer), tokenizer.vocabulary)
    except BaseException:
        tokens.unlink(missing_ok=True)
        raise


def _encode(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[tuple[NDArray[Any], bool]]:
    count, reported = 0, time.monotonic()
    for batch in _batches(passages):
        for passage, tokens in zip(batch, tokenizer.encode(batch), strict=True):
            count += len(tokens)
            yield tokens, passage.ends
        if time.monotonic() - reported > _REPORT_SECONDS:
            note(f"{count:,} tokens so far")
            reported = time.monotonic()


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
