"""Decides which files to read when their extension is not that of a data format.

Files such as images and scripts are never read. A file with a generic extension or none, such as `wiki.raw`,
`part-00000` or `Makefile`, may be data, and is judged by its content and by the other files of the corpus.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.data.corpus.compression import detect_codec
from xbackend.data.corpus.corpus_file import CorpusFile, total_size
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import DATA_EXTENSIONS, Format, format_extension, has_generic_extension
from xbackend.data.split_names import split_mentioned_in
from xbackend.errors import InputError

#: Matches the names that `split`, Spark and WikiExtractor give their files: `xaa`, `part-0`, `wiki_00`.
_PART_NAME = re.compile(r".*\d.*|x[a-z][a-z]")


def find_files_of_unknown_format(files: Sequence[CorpusFile], reader: Reader) -> list[CorpusFile]:
    """Return the files that should not be read because of their format, in the order of `files`."""
    known_data = []
    generic_texts = []
    for file in files:
        if not has_generic_extension(file.name):
            if format_extension(file.name) in DATA_EXTENSIONS:
                known_data.append(file)
        elif _contains_records(file, reader):
            known_data.append(file)
        else:
            generic_texts.append(file)

    _require_no_damaged_shards(generic_texts, known_data)
    data = {*known_data, *_select_texts_that_are_data(generic_texts, known_data)}
    return [file for file in files if file not in data]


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


def _require_no_damaged_shards(generic_texts: Sequence[CorpusFile], known_data: Sequence[CorpusFile]) -> None:
    """Raise InputError for a file of plain text that is numbered like the files of records beside it."""
    data_series = {_mask_numbers(file) for file in known_data}
    for file in generic_texts:
        if _mask_numbers(file) in data_series and file.size:
            raise InputError(f"{file.path} does not begin with a record, as the other shards do. Copy it again.")


def _select_texts_that_are_data(
    generic_texts: Sequence[CorpusFile], known_data: Sequence[CorpusFile]
) -> list[CorpusFile]:
    """Return the plain text files with a generic extension that should be read in addition to `known_data`.

    If `known_data` has records, none is. Otherwise the candidates are the texts named like `wiki.raw`, `part-0` or
    `train`. All are read if they are larger in total than `known_data`, and otherwise only those named after a split.
    """
    has_records = any(file.format_by_name is not Format.TEXT for file in known_data)
    if has_records:
        return []

    candidates = [file for file in generic_texts if split_mentioned_in(file.name.name) or _is_named_like_data(file)]
    if not known_data or total_size(candidates) > total_size(known_data):
        return candidates
    return [file for file in candidates if split_mentioned_in(file.name.name)]


def _is_named_like_data(file: CorpusFile) -> bool:
    """Whether the file's name has an extension or a number, as `wiki.raw` and `part-0` do and `Makefile` does not."""
    return bool(file.name.suffix or _PART_NAME.fullmatch(file.name.name))


def _mask_numbers(file: CorpusFile) -> PurePath:
    """Return the name with each number replaced by 0, so that `part-001` and `part-002` compare equal."""
    return file.name.parent / re.sub(r"\d+", "0", file.name.name)
