"""Separates data from other files by inspecting their content, where the name alone does not decide.

`Lister` calls each `leave_out_*` rule, and the rule sets `left_out_reason` on the files that it rejects. Terms:

- Records are JSON, CSV, Parquet or Arrow data, as opposed to plain text.
- A vague name has no extension, or one that does not identify a format: `part-00000`, `wiki.raw`, `Makefile`.
- A vague text is a file with a vague name that does not contain records.
"""

import itertools
import re
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.data.corpus.compression import detect_codec
from xbackend.data.corpus.corpus_file import CorpusFile, included_files, leave_out, total_size
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import DATA_EXTENSIONS, Format, format_extension, has_generic_extension
from xbackend.data.corpus.formats import read_csv_header, read_first_rows
from xbackend.data.split_names import split_mentioned_in
from xbackend.errors import InputError

#: The `split` command, Spark and WikiExtractor give their files names like these.
_PART_NAME = re.compile(r".*\d.*|x[a-z][a-z]")
_METADATA_NAME = re.compile(r"metadata|manifest|stat(istic)?s|file_?list|urls", re.IGNORECASE)
#: Data has these names too, so such a file is metadata only if it lacks the text.
_POSSIBLE_METADATA_NAME = re.compile(r"meta|index|summary|files|.*[-_.](meta(data)?|stats|index)", re.IGNORECASE)
#: Up to this size, a file may be metadata even if it is larger than the data that it describes.
_SMALL_FILE_BYTES = 1 << 16
#: Three words in a row, or a run of letters outside ASCII, since some scripts have no spaces.
_PROSE = re.compile(r"[^\W\d]\S* +[^\W\d]\S* +[^\W\d]|[^\W\x00-\x7f]{5}")
_UNREAD_FORMAT = "not a format that is read"


def leave_out_unread_formats(files: Sequence[CorpusFile], reader: Reader) -> None:
    """Leave out files in unsupported formats, such as images and scripts.

    A file with a vague name is kept if it contains records. `_vague_texts_that_are_data` decides about the others.
    """
    vague_texts = []
    for file in files:
        if has_generic_extension(file.name):
            if not _contains_records(file, reader):
                vague_texts.append(file)
        elif format_extension(file.name) not in DATA_EXTENSIONS:
            file.left_out_reason = _UNREAD_FORMAT

    leave_out(vague_texts, _UNREAD_FORMAT)
    other_data = included_files(files)
    _require_no_damaged_shards(vague_texts, other_data)
    for file in _vague_texts_that_are_data(vague_texts, other_data):
        file.left_out_reason = None


def _contains_records(file: CorpusFile, reader: Reader) -> bool:
    """Whether the file is JSON, CSV, Parquet or Arrow. An unreadable file is an error only if it looks like data."""
    # This also refuses a dangling link, which may have led to a folder of shards.
    is_compressed = detect_codec(file.path) is not None
    try:
        return reader.detect_format(file.path) is not Format.TEXT
    except InputError:
        if is_compressed or _is_named_like_data(file):
            raise
        return False


def _require_no_damaged_shards(vague_texts: Sequence[CorpusFile], other_data: Sequence[CorpusFile]) -> None:
    """Raise InputError for a file of plain text that is numbered like the files of records beside it."""
    data_series = {_name_without_numbers(file) for file in other_data}
    for file in vague_texts:
        if _name_without_numbers(file) in data_series and file.size:
            raise InputError(f"{file.path} does not begin with a record, as its fellow shards do. Copy it again.")


def _vague_texts_that_are_data(vague_texts: Sequence[CorpusFile], other_data: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the vague texts to keep, given the files `other_data` that are already known to be data.

    If the corpus has records, none is kept. Otherwise the candidates are the texts named like `wiki.raw`, `part-0` or
    `train`. They are all kept if they are larger in total than `other_data`. If not, only those named for a split are.
    """
    has_records = any(file.format_by_name is not Format.TEXT for file in other_data)
    if has_records:
        return []

    candidates = [file for file in vague_texts if split_mentioned_in(file.name.name) or _is_named_like_data(file)]
    if not other_data or total_size(candidates) > total_size(other_data):
        return candidates
    return [file for file in candidates if split_mentioned_in(file.name.name)]


def unread_files_if_most_of_folder(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the files left out for their format if they are larger in total than the included ones, or else `[]`."""
    unread = [file for file in files if file.left_out_reason == _UNREAD_FORMAT]
    if unread and total_size(unread) > total_size(included_files(files)):
        return unread
    return []


def leave_out_metadata(files: Sequence[CorpusFile], reader: Reader) -> None:
    """Leave out metadata files such as `manifest.json` or `stats.csv`, unless that would leave no files at all.

    A candidate that is larger than both `_SMALL_FILE_BYTES` and all the other data together is kept as data.
    """
    has_records = any(file.format_by_name is not Format.TEXT and not _is_named_metadata(file) for file in files)
    candidates = [file for file in files if _is_metadata(file, reader, folder_has_records=has_records)]

    size_of_rest = total_size(files) - total_size(candidates)
    max_size = max(size_of_rest, _SMALL_FILE_BYTES)
    metadata = [file for file in candidates if file.size <= max_size]
    if len(metadata) < len(files):
        leave_out(metadata, "metadata")


def _is_metadata(file: CorpusFile, reader: Reader, *, folder_has_records: bool) -> bool:
    """Whether the file is named as metadata, or holds records or JSON without any text."""
    is_one_text_among_texts = file.format_by_name is Format.TEXT and not folder_has_records
    if _is_named_metadata(file) and not is_one_text_among_texts:
        return True
    if _POSSIBLE_METADATA_NAME.fullmatch(file.stem) and reader.is_missing_text_key(file.path):
        return True
    if file.path.suffix.lower() != ".json" or _is_named_like_shard(file):
        return False
    return reader.is_json_metadata(file.path)


def leave_out_small_tables_without_text(files: Sequence[CorpusFile], reader: Reader) -> None:
    """Leave out CSV files that lack the column `data.text_key`, since they usually index or label the real data.

    Two cases suggest a wrong `data.text_key` instead. There the tables are kept, so that reading them reports it:

    - The tables without the column make up half of the corpus's bytes or more.
    - A table contains prose, and other tables are accepted as data.
    """
    tables = [file for file in files if file.format_by_name is Format.CSV]
    without_text = [file for file in tables if not _is_named_like_shard(file) and reader.is_missing_text_key(file.path)]
    if len(without_text) < len(tables):
        without_text = [file for file in without_text if not _has_prose_cells(file, reader)]
    if without_text and 2 * total_size(without_text) < total_size(files):
        leave_out(without_text, f"a table with no column {reader.text_key!r}")


def _has_prose_cells(table: CorpusFile, reader: Reader) -> bool:
    """Whether the table's header or first rows have a cell that is more than a number, a name or a label."""
    header = read_csv_header(table.path, reader.text_key, reader.encoding)
    rows = read_first_rows(table.path, header, reader.encoding)
    if not rows:
        return True  # The first row may be too long to have been read whole.
    cells = itertools.chain(header.names, *rows)
    return any(_PROSE.search(cell) for cell in cells)


def _is_named_like_data(file: CorpusFile) -> bool:
    """Whether a vague name has an extension or a number, as `wiki.raw` and `part-0` do and `Makefile` does not."""
    return bool(file.name.suffix or _PART_NAME.fullmatch(file.name.name))


def _is_named_like_shard(file: CorpusFile) -> bool:
    """Whether the file's name ends in a number, or is one word that names a split."""
    name = file.stem
    if re.search(r"\d$", name):
        return True
    return name.isalpha() and split_mentioned_in(name) is not None


def _is_named_metadata(file: CorpusFile) -> bool:
    """Whether the file is named like `metadata` or `manifest`, and has not been declared part of a split."""
    return file.split is None and _METADATA_NAME.fullmatch(file.stem) is not None


def _name_without_numbers(file: CorpusFile) -> PurePath:
    """Return the name with each number replaced by 0, so that `part-001` and `part-002` compare equal."""
    return file.name.parent / re.sub(r"\d+", "0", file.name.name)
