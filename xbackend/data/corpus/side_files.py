"""Leaves out files that accompany a corpus without being data, judging mostly by name and size.

Examples are notes, tokenizer files, virtual environments and Spark's bookkeeping. `Lister` calls each rule, and the
rule sets `left_out_reason` on the files that it rejects. "Records" are JSON, CSV, Parquet or Arrow files.
"""

import functools
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path, PurePath

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile, format_file_names, leave_out, total_size
from xbackend.data.corpus.file_names import Format, format_extension
from xbackend.data.split_names import TRAIN, split_mentioned_in, split_named_exactly
from xbackend.errors import InputError

_TOKENIZER_FILE_NAME = re.compile(
    r"(.*[-_.])?(vocab|vocabulary|merges|tokenizer(_config)?|special_tokens_map|added_tokens|stop_?words)\.(txt|json)"
    r"|dict\.txt|bpe[-_.]?codes(\.txt)?",
    re.IGNORECASE,
)
_NOTE_NAME = re.compile(
    r"(data(set)?[-_ ])?(about|description|info|information|overview|notes?|todo|credits|acknowledge?ments|sources?"
    r"|urls?|links|file_?list|files|labels|classes|schema|version|usage|log|说明|简介|数据说明)",
    re.IGNORECASE,
)
#: A text file larger than this is never treated as a note.
_MAX_NOTE_BYTES = 1 << 16
#: A file named like a note is kept among at least this many pages, if its size is within this factor of their median.
_MIN_PAGES = 2
_MAX_PAGE_SIZE_RATIO = 10
#: Text files next to records count as notes only if their total size is below this fraction of the records'.
_MAX_SHARE_OF_NOTES = 0.02
#: These folders hold Spark's and Hadoop's unfinished output, and a Delta table's history.
_BOOKKEEPING_FOLDERS = {"_temporary", "_spark_metadata", "_delta_log", "_change_data"}
#: One of these lies at the top of every environment that venv, virtualenv, uv or conda makes.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_IN_VIRTUAL_ENVIRONMENT = "in a virtual environment"
_IN_NODE_MODULES = "in node_modules"
#: The values of `left_out_reason` that `leave_out_installed_packages` sets.
INSTALLED_PACKAGE_REASONS = (_IN_VIRTUAL_ENVIRONMENT, _IN_NODE_MODULES)


def leave_out_installed_packages(files: Sequence[CorpusFile]) -> None:
    """Leave out the files of Python environments and `node_modules` folders below the job's path."""

    @functools.cache
    def is_environment(folder: Path) -> bool:
        return any(os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS)

    for file in files:
        depth = len(file.name.parent.parts)
        if any(map(is_environment, file.path.parents[:depth])):
            file.left_out_reason = _IN_VIRTUAL_ENVIRONMENT
        elif "node_modules" in file.name.parent.parts:
            file.left_out_reason = _IN_NODE_MODULES


def leave_out_writers_folders(files: Sequence[CorpusFile]) -> None:
    """Leave out what Spark, Hadoop or Delta keep for themselves. A Delta table with deleted rows raises InputError."""
    for file in files:
        if _BOOKKEEPING_FOLDERS.isdisjoint(file.name.parent.parts):
            continue
        file.left_out_reason = "in a folder of the program that wrote the data"
        if file.name.parent.name == "_delta_log" and _may_record_deletions(file):
            raise InputError(
                f"{file.path.parent.parent} is a Delta table whose files may hold rows that were deleted or replaced. "
                "Export its present rows as Parquet, or name the files to train on with a glob."
            )


def _may_record_deletions(delta_log: CorpusFile) -> bool:
    """Whether a file of a Delta table's transaction log has, or may hide, a `remove` action."""
    if delta_log.path.suffix == ".parquet":
        return True  # A checkpoint of the log sums up entries that are gone.
    if delta_log.path.suffix != ".json":
        return False
    with translate_read_errors(delta_log.path):
        return b'"remove"' in delta_log.path.read_bytes()


def leave_out_notes_and_tokenizer_files(files: Sequence[CorpusFile]) -> None:
    """Leave out files named like `vocab.txt` or `about.txt`, unless that would leave no files at all.

    In a corpus of short pages, such as a wiki or a diary, an `about.md` that resembles the other pages is kept.
    """
    tokenizer_files = [file for file in files if _TOKENIZER_FILE_NAME.fullmatch(file.name.name)]
    notes = [file for file in files if _is_short_text(file) and _NOTE_NAME.fullmatch(file.stem)]
    if len(tokenizer_files) < len(files):
        leave_out(tokenizer_files, "a tokenizer's file")
    if not notes or len(tokenizer_files) + len(notes) >= len(files):
        return

    side_paths = {file.path for file in (*tokenizer_files, *notes)}
    page_size_by_extension = _median_page_sizes([file for file in files if file.path not in side_paths])
    for note in notes:
        page_size = page_size_by_extension.get(format_extension(note.name))
        if page_size is None or not page_size / _MAX_PAGE_SIZE_RATIO <= note.size <= page_size * _MAX_PAGE_SIZE_RATIO:
            note.left_out_reason = "a note on the data"


def _median_page_sizes(data_files: Sequence[CorpusFile]) -> dict[str, float]:
    """Return the median size of the pages by extension, or `{}` unless most of the `data_files` are pages.

    A corpus with a folder such as `train/` has no pages: an `about.txt` next to that describes the data set.
    """
    sizes_by_extension: dict[str, list[int]] = {}
    for file in data_files:
        if TRAIN in map(split_named_exactly, file.name.parent.parts):
            return {}
        if _is_page(file):
            sizes_by_extension.setdefault(format_extension(file.name), []).append(file.size)

    page_count = sum(map(len, sizes_by_extension.values()))
    if 2 * page_count <= len(data_files):
        return {}
    return {
        extension: statistics.median(sizes)
        for extension, sizes in sizes_by_extension.items()
        if len(sizes) >= _MIN_PAGES
    }


def _is_page(file: CorpusFile) -> bool:
    """Whether the file is a short text that is not named for a split. `testing.md` is a page, and `test.txt` is not."""
    if format_extension(file.name) == ".md":
        return file.split is None and file.size <= _MAX_NOTE_BYTES
    return _is_short_text(file)


def leave_out_markdown_beside_shards(files: Sequence[CorpusFile]) -> None:
    """Leave out Markdown files in the folder of a data set's shards or in a parent folder, as documentation."""
    shards = [file for file in files if _is_data_set_shard(file)]
    folders = _folders_at_or_above(shards)
    for file in files:
        if file.split is None and format_extension(file.name) == ".md" and file.name.parent in folders:
            file.left_out_reason = "a card or licence"


def _is_data_set_shard(file: CorpusFile) -> bool:
    """Whether the file is Parquet or Arrow, or is no plain text and is named for a split."""
    if file.format_by_name in (Format.PARQUET, Format.ARROW):
        return True
    return file.format_by_name is not Format.TEXT and split_mentioned_in(file.stem) is not None


def leave_out_short_texts_beside_records(files: Sequence[CorpusFile]) -> list[str]:
    """Leave out small text files in the folder of record files or in a parent folder, and return warnings.

    If the texts are too large to be notes, they are all kept, and one warning says so.
    """
    record_files = [file for file in files if file.format_by_name not in (None, Format.TEXT)]
    folders = _folders_at_or_above(record_files)
    texts = [file for file in files if _is_unlabelled_text(file) and file.name.parent in folders]
    if not texts:
        return []

    is_small_share = total_size(texts) < _MAX_SHARE_OF_NOTES * total_size(record_files)
    if is_small_share and all(_is_short_text(file) for file in texts):
        leave_out(texts, "a short text beside the records")
        return []
    names = format_file_names(texts)
    return [f"{names}: plain text beside records is data too. To read the records alone, give a glob"]


def _folders_at_or_above(files: Sequence[CorpusFile]) -> set[PurePath]:
    folders: set[PurePath] = set()
    for file in files:
        folders.update(file.name.parents)
    return folders


def _is_unlabelled_text(file: CorpusFile) -> bool:
    """Whether the file is plain text that neither a declaration nor its own name gives to a split."""
    return file.format_by_name is Format.TEXT and file.split is None and split_mentioned_in(file.stem) is None


def _is_short_text(file: CorpusFile) -> bool:
    return _is_unlabelled_text(file) and file.size <= _MAX_NOTE_BYTES
