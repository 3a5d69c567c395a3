"""Finds the JSON and CSV files that describe, index or label a corpus, as opposed to containing its text."""

import itertools
import re
from collections.abc import Sequence

from xbackend.data.corpus.corpus_file import CorpusFile, total_size
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import Format
from xbackend.data.corpus.previews import read_csv_header, read_first_rows
from xbackend.data.split_names import split_mentioned_in

_METADATA_NAME = re.compile(r"metadata|manifest|stat(istic)?s|file_?list|urls", re.IGNORECASE)
#: Data files have these names too, so such a file is metadata only if it lacks `data.text_key`.
_POSSIBLE_METADATA_NAME = re.compile(r"meta|index|summary|files|.*[-_.](meta(data)?|stats|index)", re.IGNORECASE)
#: Up to this size, a file may be metadata even if it is larger than the data that it describes.
_SMALL_FILE_BYTES = 1 << 16
#: Matches three words in a row, or a run of letters outside ASCII, since some scripts have no spaces.
_PROSE = re.compile(r"[^\W\d]\S* +[^\W\d]\S* +[^\W\d]|[^\W\x00-\x7f]{5}")


def find_metadata(files: Sequence[CorpusFile], reader: Reader) -> list[CorpusFile]:
    """Return the metadata files, such as `manifest.json` or `stats.csv`, but never all of `files`.

    A candidate that is larger than both `_SMALL_FILE_BYTES` and all the other data together is kept as data.
    """
    has_records = any(file.format_by_name is not Format.TEXT and not _is_named_metadata(file) for file in files)
    candidates = [file for file in files if _is_metadata(file, reader, folder_has_records=has_records)]

    size_of_rest = total_size(files) - total_size(candidates)
    max_size = max(size_of_rest, _SMALL_FILE_BYTES)
    metadata = [file for file in candidates if file.size <= max_size]
    if len(metadata) == len(files):
        return []
    return metadata


def _is_metadata(file: CorpusFile, reader: Reader, *, folder_has_records: bool) -> bool:
    """Whether the file is named as metadata, or is a JSON or CSV file without any text."""
    is_one_text_among_texts = file.format_by_name is Format.TEXT and not folder_has_records
    if _is_named_metadata(file) and not is_one_text_among_texts:
        return True
    if _POSSIBLE_METADATA_NAME.fullmatch(file.stem) and reader.is_missing_text_key(file.path):
        return True
    if file.path.suffix.lower() != ".json" or _is_named_like_shard(file):
        return False
    return reader.is_json_metadata(file.path)


def find_tables_without_text(files: Sequence[CorpusFile], reader: Reader) -> list[CorpusFile]:
    """Return the CSV files that lack the column `data.text_key`. They usually index or label the real data.

    Two cases suggest a wrong `data.text_key` instead. Such tables are not returned, so that reading them fails:

    - The tables without the column make up half of the corpus's bytes or more.
    - A table contains prose, and other tables are accepted as data.
    """
    tables = [file for file in files if file.format_by_name is Format.CSV]
    without_text = [file for file in tables if not _is_named_like_shard(file) and reader.is_missing_text_key(file.path)]
    if len(without_text) < len(tables):
        without_text = [file for file in without_text if not _has_prose_cells(file, reader)]
    if without_text and 2 * total_size(without_text) < total_size(files):
        return without_text
    return []


def _has_prose_cells(table: CorpusFile, reader: Reader) -> bool:
    """Whether the table's header or first rows have a cell that is more than a number, a name or a label."""
    header = read_csv_header(table.path, reader.text_key, reader.encoding)
    rows = read_first_rows(table.path, header, reader.encoding)
    if not rows:
        return True  # The first row may be too long to have been read whole.
    cells = itertools.chain(header.names, *rows)
    return any(_PROSE.search(cell) for cell in cells)


def _is_named_like_shard(file: CorpusFile) -> bool:
    """Whether the file's name ends in a number, or is one word that names a split."""
    name = file.stem
    if re.search(r"\d$", name):
        return True
    return name.isalpha() and split_mentioned_in(name) is not None


def _is_named_metadata(file: CorpusFile) -> bool:
    """Whether the file is named like `metadata` or `manifest`, and has not been declared part of a split."""
    return file.split is None and _METADATA_NAME.fullmatch(file.stem) is not None
