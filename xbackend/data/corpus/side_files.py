"""Text and folders that accompany a corpus: a tokenizer's files, notes, and what a writer keeps for itself."""

import re
from collections.abc import Sequence

from xbackend.data.corpus.compression import reading
from xbackend.data.corpus.formats import FORMAT_ENDINGS, Format, bare_name, ending
from xbackend.data.corpus.walk import Found, total_size
from xbackend.data.split_names import split_named
from xbackend.errors import InputError

_TOKENIZERS_FILE = re.compile(
    r"(.*[-_.])?(vocab|vocabulary|merges|tokenizer(_config)?|special_tokens_map|added_tokens|stop_?words)\.(txt|json)"
    r"|dict\.txt|bpe[-_.]?codes(\.txt)?",
    re.IGNORECASE,
)
_NAME_OF_A_NOTE = re.compile(
    r"(data(set)?[-_ ])?(about|description|info|information|overview|notes?|todo|credits|acknowledge?ments|sources?"
    r"|urls?|links|file_?list|files|labels|classes|schema|version|usage|log|说明|简介|数据说明)",
    re.IGNORECASE,
)
#: A longer text is data, whatever it is called.
_NOTE_BYTES = 1 << 16
#: Text beside records that comes to less than this share of them only accompanies them.
_SLIGHT = 0.02
#: Spark's and Hadoop's unfinished output, and a Delta table's history.
_WRITERS_FOLDERS = {"_temporary", "_spark_metadata", "_delta_log", "_change_data"}


def leave_out_writers_folders(files: Sequence[Found]) -> None:
    for file in files:
        if _WRITERS_FOLDERS.isdisjoint(file.name.parent.parts):
            continue
        file.left_out = "in a folder of the program that wrote the data"
        if file.name.parent.name == "_delta_log" and _may_withdraw_rows(file):
            raise InputError(
                f"{file.path.parent.parent} is a Delta table whose files may hold rows that were deleted or replaced. "
                "Export its present rows as Parquet, or name the files to train on with a glob."
            )


def _may_withdraw_rows(log: Found) -> bool:
    if log.path.suffix != ".json":
        return log.path.suffix == ".parquet"  # It sums up entries that are gone.
    with reading(log.path):
        return b'"remove"' in log.path.read_bytes()


def leave_out_notes(files: Sequence[Found]) -> None:
    """Files that are known by their names. Where there is nothing else, they are the data."""
    tokenizers = [file for file in files if _TOKENIZERS_FILE.fullmatch(file.name.name)]
    notes = [file for file in files if _is_short_text(file) and _NAME_OF_A_NOTE.fullmatch(bare_name(file.name))]
    if len(tokenizers) < len(files):
        for file in tokenizers:
            file.left_out = "a tokenizer's file"
    if len(tokenizers) + len(notes) < len(files):
        for file in notes:
            file.left_out = "a note on the data"


def leave_out_slight_text(files: Sequence[Found]) -> list[str]:
    """Text under any other name that lies with records, or above them. Returns a warning if it is trained on."""
    records = [file for file in files if _format(file) not in (None, Format.TEXT)]
    folders = {folder for file in records for folder in file.name.parents}
    texts = [file for file in files if _is_unlabelled_text(file) and file.name.parent in folders]
    if all(map(_is_short_text, texts)) and total_size(texts) < _SLIGHT * total_size(records):
        for file in texts:
            file.left_out = "a short text beside the records"
        return []
    if not texts:
        return []
    more = f" and {len(texts) - 1:,} more" if len(texts) > 1 else ""
    return [f"{texts[0].name}{more}: plain text beside records is data too. To read the records alone, give a glob"]


def _format(file: Found) -> Format | None:
    return FORMAT_ENDINGS.get(ending(file.name))


def _is_unlabelled_text(file: Found) -> bool:
    return _format(file) is Format.TEXT and file.split is None and split_named(bare_name(file.name)) is None


def _is_short_text(file: Found) -> bool:
    return _is_unlabelled_text(file) and total_size([file]) <= _NOTE_BYTES
