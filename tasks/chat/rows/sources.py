"""Turns each entry of `data.path`, and `eval.path`, into encoded rows.

The steps are those of a text corpus, in `xbackend.data.sources`: list the files and assign them to splits, encode the
files of each path and split, and remove from training the rows that are also held out.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend.data import builtin
from xbackend.data.cache import cache_folder, cache_key, list_generated_folders
from xbackend.data.corpus.corpus_file import CorpusFile, leave_out
from xbackend.data.corpus.listing import Lister, Listing
from xbackend.data.corpus.rows import RowReader
from xbackend.data.corpus.selection import select_files
from xbackend.data.duplicates import find_kept_documents
from xbackend.data.sources import Corpus, Source
from xbackend.data.split_names import SPLITS, TRAIN
from xbackend.data.tokenizing import FileCounts, TokenizedFiles, translate_cache_errors
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.job.file import JobFile
from xbackend.job.findings import replace_control_characters
from xbackend.job.model import ResolvedModel

from ..template.chat_template import ChatTemplate
from .cache import RowEncoder, RowKind, find_labelled_prefix
from .columns import ColumnMap
from .counts import RowCounts
from .rehearsal import make_rehearsal_rows
from .store import ROW_RECORD, DataFile, StoredRows, list_store_files


@dataclass(frozen=True)
class RowSource:
    """One entry of `data.path`, or `eval.path`."""

    #: The files that are read and left out, with their counts, in the form that reports on a text corpus have.
    report: Source
    rows_by_split: dict[str, StoredRows]
    weight: float | None

    def list_counts(self, split: str) -> dict[str, RowCounts]:
        """Return the counts of each file of the split, by the file's name."""
        counts_by_file = self.report.corpus_by_split[split].counts_by_file
        return {name: counts for name, counts in counts_by_file.items() if isinstance(counts, RowCounts)}


def prepare_row_sources(
    file: JobFile, model: ResolvedModel, kind: RowKind[Any], template: ChatTemplate
) -> list[RowSource]:
    """Find, choose and encode the job's files. The result has each entry of `data.path`, and then `eval.path`."""
    data = file.job.data
    if data.path is None:
        raise InputError("the job has no data. Set data.path to a file of rows, a folder or a glob.")
    columns = ColumnMap(data.columns)
    problems = list(columns.find_problems())
    if problems:
        raise InputError("\n".join(problems))

    cache = cache_folder(file)
    reader = RowReader("messages", data.encoding, None, named_splits=data.named_splits, is_row=columns.is_row)
    lister = Lister(reader, root=file.root, cache=cache, skipped_folders=list_generated_folders(file))
    listings = [_list_entry(lister, "data.path", entry.path, kind) for entry in data.path]
    weights = [entry.weight for entry in data.path]
    eval_listing = None
    if file.job.eval.path:
        eval_listing = _list_entry(lister, "eval.path", file.job.eval.path, kind)
    select_files(listings, eval_listing, data.split)
    if eval_listing:
        listings.append(eval_listing)
        weights.append(None)

    encoder = RowEncoder(kind, template, reader=reader, columns=columns, seq_len=data.seq_len, cache=cache)
    sources = [_encode_listing(listing, weight, encoder) for listing, weight in zip(listings, weights, strict=True)]
    _require_known_tokens(sources, model.sizes.vocabulary)
    _require_stated_columns(sources, columns)

    held_out = []
    for source in sources:
        held_out += [rows.prefix for split, rows in source.rows_by_split.items() if split != TRAIN]
    with translate_cache_errors(cache):
        return [_remove_duplicates(source, held_out) for source in sources]


def _list_entry(lister: Lister, job_key: str, entry: str, kind: RowKind[Any]) -> Listing:
    """List one path of the job. The rows of a rehearsal are first written to the cache."""
    if entry == builtin.REHEARSAL:
        rows = make_rehearsal_rows(as_pairs=len(kind.side_names) > 1)
        path = builtin.write_records(entry, rows, lister.cache)
        return Listing(job_key, entry, [CorpusFile(path, PurePath(entry), split=TRAIN)], is_single_file=True)
    if entry.startswith(builtin.PREFIX):
        raise InputError(f"{job_key}: {entry} has no {kind.noun}s. Name a file of rows, or use {builtin.REHEARSAL}.")

    listing = lister.list_entry(job_key, entry)
    if listing.has_token_files:
        raise InputError(
            f"{job_key}: {entry} holds token files, which do not say what is an answer. Name a file of {kind.noun}s."
        )
    return listing


def _encode_listing(listing: Listing, weight: float | None, encoder: RowEncoder[Any]) -> RowSource:
    """Encode the files of each split. A split that has no row left is kept, so that its counts can be reported."""
    corpus_by_split = {}
    rows_by_split = {}
    for split in SPLITS:
        files = listing.files_of_split(split)
        if not files:
            continue
        encoded = encoder.encode_files([file.path for file in files])
        is_unused_split = split != TRAIN and listing.job_key == "data.path"
        if is_unused_split and not any(counts.rows for counts in encoded.counts):
            leave_out(files, f"a {split} split without rows")
            continue

        counts_by_file: dict[str, FileCounts] = {}
        data_files = []
        for file, counts in zip(files, encoded.counts, strict=True):
            counts_by_file[str(file.name)] = counts
            data_files.append(DataFile(replace_control_characters(str(file.name)), counts.format))
        corpus_by_split[split] = Corpus(listing.entry, (encoded.prefix,), weight, counts_by_file=counts_by_file)
        rows_by_split[split] = StoredRows(encoded.prefix, list_store_files(encoded.prefix).rows, tuple(data_files))

    left_out_reasons = {str(file.name): file.left_out_reason for file in listing.files if file.left_out_reason}
    report = Source(listing.job_key, listing.entry, corpus_by_split, left_out_reasons, warnings=listing.warnings)
    return RowSource(report, rows_by_split, weight)


def list_all_counts(sources: Sequence[RowSource]) -> list[RowCounts]:
    """Return the counts of every file of every split."""
    all_counts: list[RowCounts] = []
    for source in sources:
        for split in source.rows_by_split:
            all_counts += source.list_counts(split).values()
    return all_counts


def _require_known_tokens(sources: Sequence[RowSource], vocabulary: int) -> None:
    """Refuse a token that the model lacks. A vocabulary-parallel embedding would not fail on it."""
    highest_token = max(counts.highest_token for counts in list_all_counts(sources))
    if highest_token >= vocabulary:
        raise InputError(
            f"the rows have the token {highest_token}, but the model's vocabulary has only {vocabulary}. "
            "Set data.tokenizer to the model's own, or raise its vocab_size."
        )


def _require_stated_columns(sources: Sequence[RowSource], columns: ColumnMap) -> None:
    """Refuse a column of `data.columns` that no row has. A misspelled system column would otherwise go unnoticed."""
    all_counts = list_all_counts(sources)
    if not any(counts.rows for counts in all_counts):
        return
    for part, column in columns.stated.items():
        if not any(part in counts.parts for counts in all_counts):
            raise InputError(f"data.columns names {column!r} as the {part}, but no row has such a column. Correct it.")


def _remove_duplicates(source: RowSource, held_out: Sequence[Path]) -> RowSource:
    """Return the source without training rows that are held out, and without files whose rows are all in others."""
    stored = source.rows_by_split.get(TRAIN)
    if stored is None or stored.count_rows() == 0:
        return source
    corpus = source.report.corpus_by_split[TRAIN]
    encoded = TokenizedFiles(stored.prefix, list(corpus.counts_by_file.values()))
    with tempfile.TemporaryDirectory(dir=stored.prefix.parent, prefix=".") as scratch:
        labelled_prefix = find_labelled_prefix(stored.prefix)
        kept = find_kept_documents(encoded, held_out, labelled_prefix=labelled_prefix, scratch=Path(scratch))
    if not kept.is_kept.any():
        raise InputError(
            f"data.path: every row of {source.report.entry} is also held out, so none is left to train on. "
            "Hold out other rows, or use data.split."
        )
    if not kept.is_kept.all():
        key = cache_key(stored.prefix.name, [prefix.name for prefix in held_out])
        kept_records = stored.prefix.with_name(f"{key}.rows")
        _write_kept_records(stored, kept.is_kept, kept_records)
        stored = replace(stored, records=kept_records)

    labels_by_file = np.zeros(len(kept.counts), np.int64)
    for records in stored.read_records():
        np.add.at(labels_by_file, records["file"], records["labels"].astype(np.int64))
    counts_by_file: dict[str, FileCounts] = {}
    left_out_reasons = dict(source.report.left_out_reasons)
    for name, counts, labels in zip(corpus.counts_by_file, kept.counts, labels_by_file, strict=True):
        assert isinstance(counts, RowCounts)
        if counts.is_redundant:
            left_out_reasons[name] = "its rows are all in other files"
        else:
            counts_by_file[name] = replace(counts, labels=int(labels))

    corpus_by_split = {**source.report.corpus_by_split, TRAIN: replace(corpus, counts_by_file=counts_by_file)}
    report = replace(source.report, corpus_by_split=corpus_by_split, left_out_reasons=left_out_reasons)
    return replace(source, report=report, rows_by_split={**source.rows_by_split, TRAIN: stored})


def _write_kept_records(stored: StoredRows, is_kept: NDArray[np.bool_], destination: Path) -> None:
    """Write the records of the rows that are kept, unless the cache has them already."""
    if destination.exists() and destination.stat().st_size == np.count_nonzero(is_kept) * ROW_RECORD.itemsize:
        return
    start = 0
    with atomic_write(destination) as temporary, temporary.open("wb") as output:
        for records in stored.read_records():
            output.write(records[is_kept[start : start + len(records)]].tobytes())
            start += len(records)
