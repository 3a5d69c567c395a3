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
from xbackend.data.corpus.formats import Format, ending, looks_like_table
from xbackend.data.corpus.passages import Passage
from xbackend.data.document_log import DocumentLogWriter, log_path
from xbackend.data.indexed import token_files, write_tokens
from xbackend.data.stitching import encode_passages
from xbackend.data.tokenizer import Tokenizer, Tokens
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.files.digests import file_digests
from xbackend.messages import note

#: Part of every name. Raise it when the same text and tokenizer would give other tokens.
_VERSION = 4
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
    #: Whether this is a text file whose lines look like the rows of a table.
    looks_like_table: bool = False
    #: Documents that were removed because the validation or test data has them too.
    held_out: int = 0
    #: Tokens in the documents that repeat another of the corpus.
    repeated_tokens: int = 0
    #: Whether the file was removed because other files have all of its documents.
    is_redundant: bool = False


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
        raise cache_error(cache, error) from None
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
        raise cache_error(cache, error) from None


def _folder(cache: Path) -> Path:
    folder = cache / "tokens"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_error(cache: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot tokenize into {cache}: {error}. If that folder is the trouble, set data.cache to another."
    )


def _contents(files: Sequence[Path]) -> list[tuple[str | None, str, str]]:
    """All that decides, of each file, what is read from it."""
    codecs = [codec_of(file) for file in files]
    return list(zip(codecs, map(ending, files), file_digests(files), strict=True))


def _recall(prefix: Path) -> list[Counts] | None:
    if not all(file.exists() for file in (*token_files(prefix), log_path(prefix))):
        return None
    return read_counts(prefix)


def write_counts(prefix: Path, counts: Sequence[Counts]) -> None:
    with atomic_write(prefix.with_suffix(".counts")) as own:
        own.write_text(json.dumps([asdict(one) for one in counts]))


def read_counts(prefix: Path) -> list[Counts] | None:
    try:
        return [Counts(**one) for one in json.loads(prefix.with_suffix(".counts").read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _write(prefix: Path, files: Sequence[Path], tokenizer: Tokenizer, reader: Reader) -> list[Counts]:
    counts = [Counts(str(reader.format_of(file))) for file in files]
    note(f"tokenizing {files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else ""))
    reader.require_one_split(files, prefix.parent)

    def passages(log: DocumentLogWriter) -> Iterator[tuple[int, Passage]]:
        for number, file in enumerate(files):
            for passage in reader.passages(file, prefix.parent):
                if passage.starts and counts[number].format == Format.TEXT:
                    counts[number].looks_like_table = looks_like_table(passage.text)
                if passage.text:
                    log.add_passage(passage)
                    yield number, passage
                else:
                    counts[number].empty += 1

    def sequences(log: DocumentLogWriter) -> Iterator[tuple[Tokens, bool]]:
        reported = time.monotonic()
        for encoded in encode_passages(passages(log), tokenizer):
            own = counts[encoded.file]
            log.add_tokens(len(encoded.tokens), ends_document=encoded.ends_document)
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
    prefix.with_suffix(".counts").unlink(missing_ok=True)
    try:
        with log_path(prefix).open("wb") as log_file:
            write_tokens(prefix, sequences(DocumentLogWriter(log_file)), tokenizer.vocabulary)
    except BaseException:
        tokens.unlink(missing_ok=True)
        raise
    write_counts(prefix, counts)
    return counts
