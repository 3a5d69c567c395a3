"""Removes validation and test documents from tokenized training data, and counts repeated documents.

The input is pairs of token files, `PREFIX.bin` and `PREFIX.idx`. Next to each pair is a log with one `DOCUMENT_RECORD`
(digest, token count) per document.

Documents are compared by digest. The digests are partitioned into bucket files on disk and compared one bucket at a
time, so that memory use does not grow with the corpus.
"""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from xbackend.data.cache import cache_key
from xbackend.data.document_log import DOCUMENT_RECORD, log_path
from xbackend.data.indexed import Tokens, open_tokens, token_files, write_tokens
from xbackend.data.tokenizing import FileCounts, TokenizedFiles, read_counts, write_counts

_DOCUMENTS_IN_MEMORY = 1 << 17
_TOKENS_IN_MEMORY = 1 << 20
_MAX_BUCKETS = 1 << 10
#: A short document that the training data has this often is a common phrase, such as a heading or "Yes.". Held-out
#: data contains such phrases by chance, so they are kept. A rare short document may be a real leak, and is removed.
_MAX_PHRASE_TOKENS = 50
_MIN_PHRASE_OCCURRENCES = 3

#: One occurrence of a document. `number` is its index in the training data. Of the occurrences of one digest, the one
#: with the lowest `priority`, and then the lowest `number`, is the original.
_OCCURRENCE = np.dtype([("digest", "<u8"), ("priority", "<i4"), ("number", "<i8"), ("is_short", "?")])
_HELD_OUT_PRIORITY = -1

#: A NumPy array of `_OCCURRENCE` or of `DOCUMENT_RECORD`.
_Records = NDArray[np.void]
#: A `_Status` for each training document.
_Statuses = NDArray[np.uint8]


class _Status(IntEnum):
    """How a training document relates to the other documents of the job."""

    #: The first occurrence of its text, in the largest file that contains the text.
    ORIGINAL = 0
    #: A later occurrence in that same file. Common phrases that are also held out get this status too, and are kept.
    REPEATS_IN_ITS_FILE = 1
    #: An occurrence in any other file. A file with such documents and no original is redundant.
    REPEATS_ANOTHER_FILE = 2
    #: The validation or test data contains the text, so the document is removed.
    HELD_OUT = 3


@dataclass(frozen=True)
class _DocumentBatch:
    """Consecutive training documents of one file. Both arrays have shape (documents,)."""

    file_number: int
    lengths: NDArray[np.int64]
    statuses: _Statuses


@dataclass(frozen=True)
class KeptDocuments:
    """Which training documents are neither held out nor in a redundant file."""

    #: The shape is (documents,).
    is_kept: NDArray[np.bool_]
    #: Each file's counts without its held-out documents.
    counts: list[FileCounts]


def remove_duplicates(training: TokenizedFiles, held_out: Sequence[Path], vocabulary: int) -> TokenizedFiles:
    """Return `training` without held-out documents, and without files whose documents are all in larger files.

    `held_out` has the prefixes of the tokenized validation and test data. Common phrases and other repeats are counted
    and kept. The result is cached, and the tokens are copied only if a document is removed.
    """
    held_out_names = [prefix.name for prefix in held_out]
    key = cache_key(training.prefix.name, held_out_names, _MAX_PHRASE_TOKENS, _MIN_PHRASE_OCCURRENCES)
    filtered = training.prefix.with_name(key)

    with FileLock(f"{filtered}.lock"):
        result = _load_cached_result(training, filtered)
        if result is not None:
            return result

        with tempfile.TemporaryDirectory(dir=filtered.parent, prefix=".") as scratch:
            statuses = _classify_documents(training, held_out, Path(scratch), max_phrase_tokens=_MAX_PHRASE_TOKENS)
            counts = _recount_files(training, statuses)
            prefix = training.prefix
            if _removes_documents(counts):
                write_tokens(filtered, _read_kept_tokens(training, counts, statuses), vocabulary)
                prefix = filtered
        write_counts(filtered, counts)
    return TokenizedFiles(prefix, counts)


def find_kept_documents(
    training: TokenizedFiles, held_out: Sequence[Path], *, labelled_prefix: Path, scratch: Path
) -> KeptDocuments:
    """Return which documents to keep, where each is a whole sample. It reads only the logs, and no tokens.

    The rules are those of `remove_duplicates`, except that no sample counts as a common phrase. The log of
    `labelled_prefix` has the training documents again, with digests that cover their labels too. A sample is held out
    if its tokens are, but it repeats another only if it also teaches the same.
    """
    labelled = TokenizedFiles(labelled_prefix, training.counts)
    statuses = _classify_documents(labelled, [], Path(tempfile.mkdtemp(dir=scratch)), max_phrase_tokens=0)
    if held_out:
        statuses_by_tokens = _classify_documents(training, held_out, scratch, max_phrase_tokens=0)
        statuses[statuses_by_tokens == _Status.HELD_OUT] = _Status.HELD_OUT

    counts = _recount_files(training, statuses)
    is_redundant = np.repeat([file.is_redundant for file in counts], [file.documents for file in training.counts])
    return KeptDocuments(is_kept=(statuses != _Status.HELD_OUT) & ~is_redundant, counts=counts)


def _load_cached_result(training: TokenizedFiles, filtered: Path) -> TokenizedFiles | None:
    """Return the cached result under the prefix `filtered`, or None if it is missing or incomplete."""
    counts = read_counts(filtered)
    if counts is None:
        return None
    if not _removes_documents(counts):
        return TokenizedFiles(training.prefix, counts)
    if all(file.exists() for file in token_files(filtered)):
        return TokenizedFiles(filtered, counts)
    return None


def _removes_documents(counts: Sequence[FileCounts]) -> bool:
    return any(file.held_out or file.is_redundant for file in counts)


def _classify_documents(
    training: TokenizedFiles, held_out: Sequence[Path], scratch: Path, *, max_phrase_tokens: int
) -> _Statuses:
    """Return the status of each training document, in an array that is mapped from a file in `scratch`."""
    document_count = sum(file.documents for file in training.counts)
    if document_count == 0:
        return np.empty(0, np.uint8)

    logged_bytes = sum(log_path(prefix).stat().st_size for prefix in (training.prefix, *held_out))
    occurrence_count = logged_bytes // DOCUMENT_RECORD.itemsize
    bucket_count = min(math.ceil(occurrence_count / _DOCUMENTS_IN_MEMORY), _MAX_BUCKETS)
    buckets = [scratch / f"bucket-{number}" for number in range(bucket_count)]
    for occurrences in _read_training_occurrences(training, max_phrase_tokens):
        _append_to_buckets(occurrences, buckets)
    for occurrences in _read_held_out_occurrences(held_out):
        _append_to_buckets(occurrences, buckets)

    statuses = np.memmap(scratch / "statuses", np.uint8, mode="w+", shape=document_count)
    for bucket in buckets:
        if bucket.exists():
            _classify_bucket(bucket, statuses)
    return statuses


def _read_training_occurrences(training: TokenizedFiles, max_phrase_tokens: int) -> Iterator[_Records]:
    """Yield an `_OCCURRENCE` for each training document, in batches.

    A document's priority is its file's rank by size, with 0 for the largest. So if `all.jsonl` contains every document
    of `part1.jsonl`, the originals are in `all.jsonl`, and the part is the redundant file.
    """
    largest_first = np.argsort([-file.tokens for file in training.counts], kind="stable")
    priority_of_file = np.argsort(largest_first)
    file_ends = np.cumsum([file.documents for file in training.counts])

    first_number = 0
    for documents in _read_records(log_path(training.prefix), DOCUMENT_RECORD):
        numbers = first_number + np.arange(len(documents))
        files = np.searchsorted(file_ends, numbers, side="right")
        occurrences = np.empty(len(documents), _OCCURRENCE)
        occurrences["digest"] = documents["digest"]
        occurrences["priority"] = priority_of_file[files]
        occurrences["number"] = numbers
        occurrences["is_short"] = documents["tokens"] <= max_phrase_tokens
        yield occurrences
        first_number += len(documents)


def _read_held_out_occurrences(held_out: Sequence[Path]) -> Iterator[_Records]:
    """Yield an `_OCCURRENCE` for each held-out document, in batches, with a priority that beats all training files."""
    for prefix in held_out:
        for documents in _read_records(log_path(prefix), DOCUMENT_RECORD):
            occurrences = np.zeros(len(documents), _OCCURRENCE)
            occurrences["digest"] = documents["digest"]
            occurrences["priority"] = _HELD_OUT_PRIORITY
            yield occurrences


def _append_to_buckets(occurrences: _Records, buckets: Sequence[Path]) -> None:
    """Append each occurrence to the bucket file that its digest chooses."""
    bucket_numbers = occurrences["digest"] % len(buckets)
    order = np.argsort(bucket_numbers)
    used_buckets, starts = np.unique(bucket_numbers[order], return_index=True)
    groups = np.split(occurrences[order], starts[1:])
    for number, group in zip(used_buckets, groups, strict=True):
        with buckets[number].open("ab") as file:
            file.write(group.tobytes())


def _classify_bucket(bucket: Path, statuses: _Statuses) -> None:
    """Set the status of the bucket's training documents, by comparing each with the original of its digest."""
    originals = _find_originals(bucket)
    is_phrase = _count_short_occurrences(bucket, originals) >= _MIN_PHRASE_OCCURRENCES
    for occurrences in _read_records(bucket, _OCCURRENCE):
        training = occurrences[occurrences["priority"] != _HELD_OUT_PRIORITY]
        positions = np.searchsorted(originals["digest"], training["digest"])
        original = originals[positions]
        is_held_out = original["priority"] == _HELD_OUT_PRIORITY

        # Later assignments override earlier ones.
        status = np.full(len(training), _Status.ORIGINAL, np.uint8)
        status[original["number"] != training["number"]] = _Status.REPEATS_IN_ITS_FILE
        status[original["priority"] != training["priority"]] = _Status.REPEATS_ANOTHER_FILE
        status[is_held_out] = _Status.HELD_OUT
        status[is_held_out & is_phrase[positions]] = _Status.REPEATS_IN_ITS_FILE
        statuses[training["number"]] = status


def _count_short_occurrences(bucket: Path, originals: _Records) -> NDArray[np.int64]:
    """Return how often the training data has each of the `originals` as a short document."""
    counts = np.zeros(len(originals), np.int64)
    for occurrences in _read_records(bucket, _OCCURRENCE):
        short_digests = occurrences["digest"][occurrences["is_short"]]
        np.add.at(counts, np.searchsorted(originals["digest"], short_digests), 1)
    return counts


def _find_originals(bucket: Path) -> _Records:
    """Return the original occurrence of each digest in the bucket, sorted by digest."""
    originals = np.empty(0, _OCCURRENCE)
    # A document that repeats millions of times fills one bucket, so even a bucket is read in batches.
    for occurrences in _read_records(bucket, _OCCURRENCE):
        candidates = np.concatenate([originals, occurrences])
        order = np.lexsort([candidates["number"], candidates["priority"], candidates["digest"]])
        _, firsts = np.unique(candidates["digest"][order], return_index=True)
        originals = candidates[order[firsts]]
    return originals


def _recount_files(training: TokenizedFiles, statuses: _Statuses) -> list[FileCounts]:
    """Return each training file's counts without its held-out documents, and with its repeats and redundancy set."""
    shape = (len(training.counts), len(_Status))
    documents_by_file = np.zeros(shape, np.int64)
    tokens_by_file = np.zeros(shape, np.int64)
    for batch in _read_document_batches(training, statuses):
        np.add.at(documents_by_file[batch.file_number], batch.statuses, 1)
        np.add.at(tokens_by_file[batch.file_number], batch.statuses, batch.lengths)

    recounted = []
    for counts, documents, tokens in zip(
        training.counts, documents_by_file.tolist(), tokens_by_file.tolist(), strict=True
    ):
        is_redundant = documents[_Status.REPEATS_ANOTHER_FILE] > 0 and documents[_Status.ORIGINAL] == 0
        remaining = replace(
            counts,
            documents=counts.documents - documents[_Status.HELD_OUT],
            tokens=counts.tokens - tokens[_Status.HELD_OUT],
            held_out=documents[_Status.HELD_OUT],
            repeated_tokens=tokens[_Status.REPEATS_IN_ITS_FILE] + tokens[_Status.REPEATS_ANOTHER_FILE],
            is_redundant=is_redundant,
        )
        recounted.append(remaining)
    return recounted


def _read_kept_tokens(
    training: TokenizedFiles, counts: Sequence[FileCounts], statuses: _Statuses
) -> Iterator[tuple[Tokens, bool]]:
    """Yield the tokens of the documents that stay, in chunks, each with whether it ends its document."""
    dtype = open_tokens(training.prefix).dtype
    with token_files(training.prefix).tokens.open("rb") as token_file:
        for batch in _read_document_batches(training, statuses):
            is_redundant = counts[batch.file_number].is_redundant
            for length, status in zip(batch.lengths.tolist(), batch.statuses.tolist(), strict=True):
                if is_redundant or status == _Status.HELD_OUT:
                    token_file.seek(length * dtype.itemsize, os.SEEK_CUR)
                    continue

                remaining = length
                while remaining > 0:
                    size = min(remaining, _TOKENS_IN_MEMORY)
                    remaining -= size
                    tokens = np.frombuffer(token_file.read(size * dtype.itemsize), dtype)
                    yield tokens, remaining == 0


def _read_document_batches(training: TokenizedFiles, statuses: _Statuses) -> Iterator[_DocumentBatch]:
    """Yield the lengths and the statuses of all training documents, in order."""
    start = 0
    with log_path(training.prefix).open("rb") as log:
        for file_number, counts in enumerate(training.counts):
            file_end = start + counts.documents
            while start < file_end:
                size = min(file_end - start, _DOCUMENTS_IN_MEMORY)
                records = np.frombuffer(log.read(size * DOCUMENT_RECORD.itemsize), DOCUMENT_RECORD)
                yield _DocumentBatch(file_number, records["tokens"], statuses[start : start + size])
                start += size


def _read_records(path: Path, dtype: np.dtype[np.void]) -> Iterator[_Records]:
    """Yield a file of fixed-size records in batches that fit in memory."""
    with path.open("rb") as file:
        while True:
            content = file.read(_DOCUMENTS_IN_MEMORY * dtype.itemsize)
            if not content:
                return
            yield np.frombuffer(content, dtype)
