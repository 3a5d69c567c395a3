"""Tokenizes data files into a cache, so that the same text is tokenized only once.

A cache entry is keyed by the files' content, the tokenizer and the `Reader`'s settings. It consists of four files with
a common prefix in `<cache>/tokens`:

- `PREFIX.bin` and `PREFIX.idx`: the tokens, in Megatron's format.
- `PREFIX.documents`: a digest and a length for each document, for finding duplicates.
- `PREFIX.counts`: a `FileCounts` for each input file, as JSON. It is written last.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from xbackend.data.cache import cache_key
from xbackend.data.corpus.compression import detect_codec
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import Format, format_extension
from xbackend.data.corpus.formats import looks_like_table
from xbackend.data.corpus.passages import Passage
from xbackend.data.document_log import DocumentLogWriter, log_path
from xbackend.data.indexed import Tokens, token_files, write_tokens
from xbackend.data.stitching import encode_passages
from xbackend.data.tokenizer import Tokenizer
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.files.digests import file_digests
from xbackend.messages import note

#: This number is part of every cache key. Raise it when the same text and tokenizer would give other files.
_CACHE_VERSION = 4
_PROGRESS_INTERVAL_SECONDS = 10
#: UTF-8 never has this byte, so it can separate documents in a digest.
_DOCUMENT_SEPARATOR = b"\xff"


@dataclass
class FileCounts:
    """The statistics of one tokenized data file. The field names are keys in the output of `xb check --json`."""

    format: str
    documents: int = 0
    tokens: int = 0
    #: The number of records that have no text, and so give no document.
    empty: int = 0
    #: The number of cuts in long documents at which the tokens may differ from the whole document's.
    seams: int = 0
    #: Whether this is a text file whose lines look like the rows of a table.
    looks_like_table: bool = False
    #: The number of documents that were removed because the validation or test data has them too.
    held_out: int = 0
    #: The number of tokens in documents that repeat another document of the corpus.
    repeated_tokens: int = 0
    #: Whether the file was removed because other files have all of its documents.
    is_redundant: bool = False


@dataclass(frozen=True)
class TokenizedFiles:
    """The one pair of token files that several data files were tokenized into."""

    prefix: Path
    #: The counts of each data file, in the order of the tokens.
    counts: list[FileCounts]


def tokenize_files(files: Sequence[Path], *, tokenizer: Tokenizer, reader: Reader, cache: Path) -> TokenizedFiles:
    """Return the cached token files for `files`, creating them if needed. A file lock lets only one process do so."""
    with translate_cache_errors(cache):
        key = cache_key(_CACHE_VERSION, tokenizer.fingerprint, reader, compute_content_keys(files))
        prefix = make_token_folder(cache) / key
        counts = _read_counts_if_complete(prefix)
        if counts is not None:
            return TokenizedFiles(prefix, counts)

        with FileLock(f"{prefix}.lock"):
            # Another process may have made the files while this one waited for the lock.
            counts = _read_counts_if_complete(prefix)
            if counts is None:
                counts = _Tokenization(files, tokenizer, reader).write(prefix)
        return TokenizedFiles(prefix, counts)


def digest_documents(file: Path, reader: Reader, cache: Path) -> str:
    """Return a digest that is the same for files with the same documents, in whatever format. It is cached."""
    with translate_cache_errors(cache):
        folder = make_token_folder(cache)
        key = cache_key(_CACHE_VERSION, reader, compute_content_keys([file]))
        cached = folder / f"{key}.sha256"
        if not cached.exists():
            digest = hashlib.sha256()
            for passage in reader.read_passages(file, scratch=folder):
                digest.update(passage.text.encode())
                if passage.text and passage.ends_document:
                    digest.update(_DOCUMENT_SEPARATOR)
            with atomic_write(cached) as temporary:
                temporary.write_bytes(digest.digest())
        return cached.read_bytes().hex()


def write_counts(prefix: Path, counts: Sequence[FileCounts]) -> None:
    """Atomically write `PREFIX.counts`."""
    records = [asdict(file_counts) for file_counts in counts]
    with atomic_write(_counts_path(prefix)) as temporary:
        temporary.write_text(json.dumps(records))


def read_counts(prefix: Path) -> list[FileCounts] | None:
    """Return the counts stored in `PREFIX.counts`, or None if they are missing or damaged."""
    try:
        records = json.loads(_counts_path(prefix).read_bytes())
        return [FileCounts(**record) for record in records]
    except (FileNotFoundError, ValueError, TypeError):
        return None


@contextlib.contextmanager
def translate_cache_errors(cache: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into an InputError that names the cache folder."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot tokenize into {cache}: {error}. If that folder is the cause, set data.cache to another."
        ) from None


class _Tokenization:
    """One pass over some data files, which writes their tokens and counts what each file gives."""

    def __init__(self, files: Sequence[Path], tokenizer: Tokenizer, reader: Reader) -> None:
        self._files = files
        self._tokenizer = tokenizer
        self._reader = reader
        self._counts = [FileCounts(format=reader.detect_format(file).value) for file in files]

    def write(self, prefix: Path) -> list[FileCounts]:
        """Write the token files, the document log and, last of all, the counts, which mark the rest as complete."""
        announcement = f"tokenizing {self._files[0]}"
        if len(self._files) > 1:
            announcement += f" and {len(self._files) - 1} more"
        note(announcement)
        self._reader.require_one_split(self._files, scratch=prefix.parent)

        pair = token_files(prefix)
        pair.token_index.unlink(missing_ok=True)
        _counts_path(prefix).unlink(missing_ok=True)
        try:
            with log_path(prefix).open("wb") as log_file:
                chunks = self._tokenize(DocumentLogWriter(log_file), scratch=prefix.parent)
                write_tokens(prefix, chunks, self._tokenizer.vocabulary)
        except BaseException:
            pair.tokens.unlink(missing_ok=True)
            raise

        write_counts(prefix, self._counts)
        return self._counts

    def _read_passages(self, log: DocumentLogWriter, scratch: Path) -> Iterator[tuple[int, Passage]]:
        """Yield each passage that has text, with the number of its file."""
        for file_number, file in enumerate(self._files):
            counts = self._counts[file_number]
            is_plain_text = counts.format == Format.TEXT
            for passage in self._reader.read_passages(file, scratch):
                if not passage.text:
                    counts.empty += 1
                    continue
                if is_plain_text and passage.starts_document:
                    counts.looks_like_table = looks_like_table(passage.text)
                log.add_passage(passage)
                yield file_number, passage

    def _tokenize(self, log: DocumentLogWriter, scratch: Path) -> Iterator[tuple[Tokens, bool]]:
        """Yield the tokens in chunks, each with whether it ends a document, and report progress now and then."""
        last_report = time.monotonic()
        for chunk in encode_passages(self._read_passages(log, scratch), self._tokenizer):
            log.add_tokens(len(chunk.tokens), ends_document=chunk.ends_document)
            counts = self._counts[chunk.file_number]
            counts.tokens += len(chunk.tokens)
            if chunk.ends_document:
                counts.documents += 1
            if chunk.is_at_inexact_cut:
                counts.seams += 1
            yield chunk.tokens, chunk.ends_document

            if time.monotonic() - last_report > _PROGRESS_INTERVAL_SECONDS:
                token_count = sum(file_counts.tokens for file_counts in self._counts)
                note(f"{token_count:,} tokens so far")
                last_report = time.monotonic()


def make_token_folder(cache: Path) -> Path:
    """Return the cache's folder of token files, which is made if need be."""
    folder = cache / "tokens"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _counts_path(prefix: Path) -> Path:
    return prefix.with_suffix(".counts")


def compute_content_keys(files: Sequence[Path]) -> list[object]:
    """Return, for each file, everything that determines its documents: its compression, extension and content."""
    codecs = [detect_codec(file) for file in files]
    extensions = [format_extension(file) for file in files]
    return list(zip(codecs, extensions, file_digests(files), strict=True))


def _read_counts_if_complete(prefix: Path) -> list[FileCounts] | None:
    """Return the counts of a cache entry that has all its files, and otherwise None."""
    needed_files = [*token_files(prefix), log_path(prefix)]
    if not all(file.exists() for file in needed_files):
        return None
    return read_counts(prefix)
