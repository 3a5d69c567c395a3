"""Tokenizing text once, into token files that are named by the text's content and the tokenizer."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from xbackend.data.cache import name_of
from xbackend.data.corpus.compression import codec_of
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.formats import ending
from xbackend.data.corpus.passages import Passage
from xbackend.data.indexed import token_files, write_tokens
from xbackend.data.stitching import encode_passages
from xbackend.data.tokenizer import Tokenizer, Tokens
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.files.digests import file_digests
from xbackend.messages import note

#: Part of every name. Raise it when the same text and tokenizer would give other tokens.
_VERSION = 3
_REPORT_SECONDS = 10


@dataclass
class Counts:
    """What one file gave."""

    format: str
    documents: int = 0
    tokens: int = 0
    #: Records with no text, which give no document.
    empty: int = 0
    #: Cuts in long documents at which the tokens may differ from the whole document's.
    seams: int = 0


@dataclass(frozen=True)
class Tokenized:
    prefix: Path
    #: For each file.
    counts: list[Counts]


def tokenized(files: Sequence[Path], tokenizer: Tokenizer, reader: Reader, cache: Path) -> Tokenized:
    """The token files for `files`. Of several processes that ask at once, one makes them."""
    try:
        prefix = _folder(cache) / name_of(_VERSION, tokenizer.fingerprint, reader, _contents(files))
        counts = _recall(prefix)
        if counts is None:
            with FileLock(f"{prefix}.lock"):
                counts = _recall(prefix) or _write(prefix, files, tokenizer, reader)
    except OSError as error:
        raise _cache_error(cache, error) from None
    return Tokenized(prefix, counts)


def text_digest(file: Path, reader: Reader, cache: Path) -> str:
    """The same for files that have the same documents, in whatever format. It is remembered."""
    try:
        memo = _folder(cache) / f"{name_of(_VERSION, reader, _contents([file]))}.sha256"
        if not memo.exists():
            digest = hashlib.sha256()
            for passage in reader.passages(file, memo.parent):
                digest.update(passage.text.encode())
                if passage.text and passage.ends:
                    digest.update(b"\xff")
            with atomic_write(memo) as own:
                own.write_bytes(digest.digest())
        return memo.read_bytes().hex()
    except OSError as error:
        raise _cache_error(cache, error) from None


def _folder(cache: Path) -> Path:
    folder = cache / "tokens"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cache_error(cache: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot tokenize into {cache}: {error}. If that folder is the trouble, set data.cache to another."
    )


def _contents(files: Sequence[Path]) -> list[tuple[str | None, str, str]]:
    """All that decides, of each file, what is read from it."""
    codecs = [codec_of(file) for file in files]
    return list(zip(codecs, map(ending, files), file_digests(files), strict=True))


def _recall(prefix: Path) -> list[Counts] | None:
    if not all(file.exists() for file in token_files(prefix)):
        return None
    try:
        return [Counts(**one) for one in json.loads(prefix.with_suffix(".counts").read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _write(prefix: Path, files: Sequence[Path], tokenizer: Tokenizer, reader: Reader) -> list[Counts]:
    counts = [Counts(str(reader.format_of(file))) for file in files]
    note(f"tokenizing {files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else ""))

    def passages() -> Iterator[tuple[int, Passage]]:
        for number, file in enumerate(files):
            reader.require_one_split(file, prefix.parent)
            for passage in reader.passages(file, prefix.parent):
                if passage.text:
                    yield number, passage
                else:
                    counts[number].empty += 1

    def sequences() -> Iterator[tuple[Tokens, bool]]:
        reported = time.monotonic()
        for encoded in encode_passages(passages(), tokenizer):
            own = counts[encoded.file]
            own.tokens += len(encoded.tokens)
            if encoded.ends_document:
                own.documents += 1
            if encoded.follows_a_seam:
                own.seams += 1
            yield encoded.tokens, encoded.ends_document
            if time.monotonic() - reported > _REPORT_SECONDS:
                note(f"{sum(one.tokens for one in counts):,} tokens so far")
                reported = time.monotonic()

    tokens, index = token_files(prefix)
    index.unlink(missing_ok=True)
    try:
        write_tokens(prefix, sequences(), tokenizer.vocabulary)
    except BaseException:
        tokens.unlink(missing_ok=True)
        raise
    with atomic_write(prefix.with_suffix(".counts")) as own:
        own.write_text(json.dumps([asdict(one) for one in counts]))
    return counts
