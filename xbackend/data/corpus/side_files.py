"""Finds the files that accompany a corpus without being data, such as notes and tokenizer files, by name and size."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from xbackend.data.corpus.corpus_file import CorpusFile, total_size
from xbackend.data.corpus.file_names import Format, format_extension
from xbackend.data.split_names import TRAIN, split_mentioned_in, split_named_exactly

#: Matches `vocab.txt`, `gpt2-merges.txt`, `tokenizer_config.json`, fairseq's `dict.txt`, and `bpe.codes`.
_TOKENIZER_FILE_NAME = re.compile(
    r"(.*[-_.])?(vocab|vocabulary|merges|tokenizer(_config)?|special_tokens_map|added_tokens|stop_?words)\.(txt|json)"
    r"|dict\.txt|bpe[-_.]?codes(\.txt)?",
    re.IGNORECASE,
)
#: Matches the stem of a note about the data, such as `about` or `dataset_description`.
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


def find_notes_and_tokenizer_files(files: Sequence[CorpusFile]) -> dict[CorpusFile, str]:
    """Return the files named like `vocab.txt` or `about.txt`, each with a description, but never all of `files`.

    In a corpus of short pages, such as a wiki or a diary, an `about.md` that resembles the other pages counts as data.
    """
    tokenizer_files = [file for file in files if _TOKENIZER_FILE_NAME.fullmatch(file.name.name)]
    if len(tokenizer_files) == len(files):
        return {}
    description_by_file = dict.fromkeys(tokenizer_files, "a tokenizer's file")

    notes = [file for file in files if _is_short_text(file) and _NOTE_NAME.fullmatch(file.stem)]
    if not notes or len(tokenizer_files) + len(notes) >= len(files):
        return description_by_file

    side_files = {*tokenizer_files, *notes}
    page_size_by_extension = _compute_median_page_sizes([file for file in files if file not in side_files])
    for note in notes:
        if not _resembles_pages(note, page_size_by_extension):
            description_by_file[note] = "a note on the data"
    return description_by_file


def _resembles_pages(file: CorpusFile, page_size_by_extension: Mapping[str, float]) -> bool:
    """Whether there are pages with the file's extension, and the file's size is close to their median."""
    page_size = page_size_by_extension.get(format_extension(file.name))
    if page_size is None:
        return False
    return page_size / _MAX_PAGE_SIZE_RATIO <= file.size <= page_size * _MAX_PAGE_SIZE_RATIO


def _compute_median_page_sizes(data_files: Sequence[CorpusFile]) -> dict[str, float]:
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


def find_markdown_beside_shards(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the Markdown files in the folder of a data set's shards or in a parent folder, which document the data."""
    shards = [file for file in files if _is_data_set_shard(file)]
    folders = _collect_parent_folders(shards)
    markdown_files = [file for file in files if file.split is None and format_extension(file.name) == ".md"]
    return [file for file in markdown_files if file.name.parent in folders]


def _is_data_set_shard(file: CorpusFile) -> bool:
    """Whether the file is Parquet or Arrow, or is named after a split and is not plain text."""
    if file.format_by_name in (Format.PARQUET, Format.ARROW):
        return True
    return file.format_by_name is not Format.TEXT and split_mentioned_in(file.stem) is not None


def find_texts_beside_records(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the plain text files of no split that are in the folder of a record file, or in a parent folder."""
    folders = _collect_parent_folders([file for file in files if _is_record_file(file)])
    return [file for file in files if _is_text_without_split(file) and file.name.parent in folders]


def are_small_enough_for_notes(texts: Sequence[CorpusFile], files: Sequence[CorpusFile]) -> bool:
    """Whether each of the `texts` is short, and together they are tiny compared to the record files among `files`."""
    record_size = total_size(file for file in files if _is_record_file(file))
    return total_size(texts) < _MAX_SHARE_OF_NOTES * record_size and all(_is_short_text(file) for file in texts)


def _is_record_file(file: CorpusFile) -> bool:
    """Whether the file has the extension of JSON, CSV, Parquet or Arrow."""
    return file.format_by_name not in (None, Format.TEXT)


def _collect_parent_folders(files: Sequence[CorpusFile]) -> set[PurePath]:
    folders: set[PurePath] = set()
    for file in files:
        folders.update(file.name.parents)
    return folders


def _is_text_without_split(file: CorpusFile) -> bool:
    """Whether the file is plain text that has no declared split, and whose name mentions none."""
    return file.format_by_name is Format.TEXT and file.split is None and split_mentioned_in(file.stem) is None


def _is_short_text(file: CorpusFile) -> bool:
    return _is_text_without_split(file) and file.size <= _MAX_NOTE_BYTES
