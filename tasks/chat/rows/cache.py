"""Encodes the rows of data files into the token cache, a batch at a time, so that each row is encoded only once.

A row has one *side* if it is a conversation, and two if it is a preference pair. A cache entry is keyed by the files'
content, the chat template and the job's settings, and consists of these files in `<cache>/tokens`:

- `PREFIX.tokens` and `PREFIX.labels`: each side's tokens, not shifted, and for each token whether it is a label.
- `PREFIX.rows`: a `ROW_RECORD` for each row that is kept.
- `PREFIX.documents`: a digest of each such row's tokens, for finding the rows that are also held out.
- `PREFIX-labelled.documents`: a digest of its tokens and labels, for finding the rows that repeat others.
- `PREFIX.counts`: a `RowCounts` for each data file, as JSON. It is written last.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Generic, NamedTuple, TypeVar

import numpy as np
from filelock import FileLock

from xbackend.data.cache import cache_key
from xbackend.data.corpus.rows import Row, RowReader, format_row_location
from xbackend.data.document_log import DOCUMENT_RECORD, log_path
from xbackend.data.tokenizing import compute_content_keys, make_token_folder, translate_cache_errors, write_counts
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.messages import note

from ..template.chat_template import ChatTemplate, EncodedConversation, TemplateFailure
from .columns import ColumnMap
from .converter import RowConverter
from .counts import (
    EMPTY_ANSWER,
    RowCounts,
    parse_row_counts,
)
from .messages import holds_turns
from .store import ROW_RECORD, TOKEN_DTYPE, list_store_files
from .truncation import truncate_and_count
from .values import RowError

#: This number is part of every cache key. Raise it when the same rows and template would give other files.
_CACHE_VERSION = 3
#: The tokenizer encodes this many rows in parallel.
_BATCH_ROWS = 256
_PROGRESS_INTERVAL_SECONDS = 10
_MAX_LISTED_PROBLEMS = 10

_Example = TypeVar("_Example")


class RowKind(ABC, Generic[_Example]):
    """What a task reads from a row, and how it encodes that: as a conversation, or as a preference pair."""

    #: What messages call one row, such as "conversation".
    noun: str
    #: What `xb check --show` calls each side of a row. A single side needs no name.
    side_names: tuple[str, ...]

    @abstractmethod
    def convert(self, converter: RowConverter, values: Mapping[str, object]) -> _Example | None:
        """Return what the row holds, or None if it has an empty answer. Raises RowError if it is malformed."""

    @abstractmethod
    def encode(
        self, template: ChatTemplate, examples: Sequence[_Example]
    ) -> list[list[EncodedConversation] | TemplateFailure]:
        """Return the sides of each example."""


@dataclass(frozen=True)
class EncodedFiles:
    """The cache entry that several data files were encoded into."""

    prefix: Path
    #: The counts of each data file, in the order of the rows.
    counts: list[RowCounts]


class _Output(NamedTuple):
    tokens: BinaryIO
    labels: BinaryIO
    rows: BinaryIO
    log: BinaryIO
    labelled_log: BinaryIO


@dataclass(frozen=True)
class RowEncoder(Generic[_Example]):
    """Encodes files with one job's settings."""

    kind: RowKind[_Example]
    template: ChatTemplate
    reader: RowReader
    columns: ColumnMap
    seq_len: int
    cache: Path

    def encode_files(self, files: Sequence[Path]) -> EncodedFiles:
        """Return the cache entry of `files`, creating it if needed. A file lock lets only one process do so."""
        settings = [self.kind.noun, self.template.fingerprint, self.reader, sorted(self.columns.stated.items())]
        with translate_cache_errors(self.cache):
            key = cache_key(_CACHE_VERSION, settings, self.seq_len, compute_content_keys(files))
            prefix = make_token_folder(self.cache) / key
            counts = _read_counts_if_complete(prefix)
            if counts is not None:
                return EncodedFiles(prefix, counts)

            with FileLock(f"{prefix}.lock"):
                # Another process may have made the files while this one waited for the lock.
                counts = _read_counts_if_complete(prefix) or self._write_entry(files, prefix)
            return EncodedFiles(prefix, counts)

    def _write_entry(self, files: Sequence[Path], prefix: Path) -> list[RowCounts]:
        announcement = f"tokenizing {files[0]}"
        if len(files) > 1:
            announcement += f" and {len(files) - 1} more"
        note(announcement)
        self.reader.require_one_split(files, scratch=prefix.parent)

        with contextlib.ExitStack() as stack:
            streams = []
            for path in _list_entry_files(prefix):
                temporary = stack.enter_context(atomic_write(path))
                streams.append(stack.enter_context(temporary.open("wb")))
            output = _Output(*streams)
            counts = [self._write_file(path, number, output, prefix.parent) for number, path in enumerate(files)]
        write_counts(prefix, counts)
        return counts

    def _write_file(self, path: Path, file_number: int, output: _Output, scratch: Path) -> RowCounts:
        counts = RowCounts(format=self.reader.detect_format(path).value)
        is_text_column = functools.cache(functools.partial(self._is_text_column, path, scratch))
        converter = RowConverter(self.columns, is_text_column)
        last_report = time.monotonic()
        with contextlib.closing(self.reader.read_rows(path, scratch)) as rows:
            while True:
                batch = list(itertools.islice(rows, _BATCH_ROWS))
                if not batch:
                    break
                for line, sides in self._encode_batch(batch, path, converter, counts):
                    kept_sides = truncate_and_count(sides, self.seq_len, line, counts)
                    if kept_sides:
                        _write_row(kept_sides, file_number, line, output)

                if time.monotonic() - last_report > _PROGRESS_INTERVAL_SECONDS:
                    note(f"{counts.rows:,} rows of {path.name} so far")
                    last_report = time.monotonic()

        counts.unread = list(converter.unread_names)
        counts.parts = sorted(converter.found_parts)
        return counts

    def _is_text_column(self, path: Path, scratch: Path, column: str) -> bool:
        """Whether at least half of the column's texts are plain, and do not look like turns in JSON."""
        plain_count = 0
        turns_count = 0
        with contextlib.closing(self.reader.read_rows(path, scratch)) as rows:
            for row in rows:
                cell = row.values.get(column)
                if not isinstance(cell, str) or not cell.strip():
                    continue
                if holds_turns(cell):
                    turns_count += 1
                else:
                    plain_count += 1
        return plain_count >= turns_count

    def _encode_batch(
        self, batch: Sequence[Row], path: Path, converter: RowConverter, counts: RowCounts
    ) -> list[tuple[int, list[EncodedConversation]]]:
        """Return the line and the sides of each row that has its answers. Raises InputError for malformed rows."""
        lines = []
        examples = []
        problems = []
        for row in batch:
            counts.rows += 1
            try:
                example = self.kind.convert(converter, row.values)
            except RowError as error:
                problems.append((row.line, str(error)))
                continue
            if example is None:
                counts.record_event(EMPTY_ANSWER, row.line)
                continue
            for event in sorted(converter.events):
                counts.record_event(event, row.line)
            lines.append(row.line)
            examples.append(example)

        encoded = []
        for line, sides in zip(lines, self.kind.encode(self.template, examples), strict=True):
            if isinstance(sides, TemplateFailure):
                problems.append((line, _explain_failure(sides)))
            else:
                encoded.append((line, sides))
        if problems:
            raise _malformed_rows_error(path, counts.format, problems)
        return encoded


def _explain_failure(failure: TemplateFailure) -> str:
    if not failure.is_templates_fault:
        return f"{failure.reason}."
    return f'{failure.reason}. Change the row, or set data.chat_template to another template, such as "chatml".'


def _malformed_rows_error(path: Path, file_format: str, problems: Sequence[tuple[int, str]]) -> InputError:
    """Return an error with the first line of each problem, so that one run shows several kinds of them."""
    lines_by_problem: dict[str, list[int]] = {}
    for line, problem in sorted(problems):
        lines_by_problem.setdefault(problem, []).append(line)

    messages = []
    for problem, lines in list(lines_by_problem.items())[:_MAX_LISTED_PROBLEMS]:
        message = f"{format_row_location(path, file_format, lines[0])}: {problem}"
        if len(lines) > 1:
            other_lines = ", ".join(map(str, lines[1:_MAX_LISTED_PROBLEMS]))
            message += f" The row(s) at {other_lines} have the same fault."
        messages.append(message)
    return InputError("\n".join(messages))


def _write_row(sides: Sequence[EncodedConversation], file_number: int, line: int, output: _Output) -> None:
    start = output.labels.tell()
    token_bytes = b"".join(side.tokens.astype(TOKEN_DTYPE).tobytes() for side in sides)
    label_bytes = b"".join(side.is_label.tobytes() for side in sides)
    output.tokens.write(token_bytes)
    output.labels.write(label_bytes)

    lengths = [len(side.tokens) for side in sides]
    label_count = sum(np.count_nonzero(side.is_label[1:]) for side in sides)
    record = (start, lengths[0], sum(lengths[1:]), label_count, file_number, line)
    output.rows.write(np.array(record, ROW_RECORD).tobytes())
    output.log.write(_make_log_record(token_bytes, sum(lengths)))
    output.labelled_log.write(_make_log_record(token_bytes + label_bytes, sum(lengths)))


def _make_log_record(content: bytes, token_count: int) -> bytes:
    digest = int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
    return np.array((digest, token_count), DOCUMENT_RECORD).tobytes()


def find_labelled_prefix(prefix: Path) -> Path:
    """Return the prefix of the entry's second log, whose digests cover the labels too."""
    return prefix.with_name(f"{prefix.name}-labelled")


def _list_entry_files(prefix: Path) -> list[Path]:
    """Return the entry's files but for the counts, in the order of `_Output`."""
    return [*list_store_files(prefix), log_path(prefix), log_path(find_labelled_prefix(prefix))]


def _read_counts_if_complete(prefix: Path) -> list[RowCounts] | None:
    """Return the counts of a cache entry whose files all have the sizes that those imply, and otherwise None."""
    try:
        records = json.loads(prefix.with_suffix(".counts").read_bytes())
        counts = [parse_row_counts(record) for record in records]
        sizes = [path.stat().st_size for path in _list_entry_files(prefix)]
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None

    tokens = sum(file.tokens for file in counts)
    rows = sum(file.documents for file in counts)
    expected_sizes = [
        tokens * TOKEN_DTYPE.itemsize,
        tokens,
        rows * ROW_RECORD.itemsize,
        rows * DOCUMENT_RECORD.itemsize,
        rows * DOCUMENT_RECORD.itemsize,
    ]
    return counts if sizes == expected_sizes else None
