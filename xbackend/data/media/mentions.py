"""Finds the files that a list or a table names, such as `val.txt` or `splits.json`, whatever its layout."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.file_index import MediaIndex, split_written_path
from xbackend.data.media.name_candidates import JSON_EXTENSIONS, read_name_candidates
from xbackend.data.media.paths import fold_case

TABLE_EXTENSIONS = (*JSON_EXTENSIONS, ".txt", ".lst", ".list", ".csv", ".tsv", ".yaml", ".yml", ".parquet", ".token")


@dataclass(frozen=True)
class Mention:
    """A name in a table, resolved to the `files` that it matches. A folder's name matches all files in the folder."""

    files: Sequence[Path]
    #: The split that the table's content assigns, as in `a.png,test` or `{"test": ["a.png"]}`. None if it assigns none.
    split: str | None
    #: Whether the written folder differs from the real one, as when `val2017/1.png` matches `train2017/1.png`.
    is_in_other_folder: bool = False
    #: The JSON object, or the row of a CSV file, that has the name as one of its values, if there is one.
    record: Mapping[str, object] | None = None


def read_mentions(table: Path, index: MediaIndex, *, match_folders: bool = False) -> list[Mention]:
    """Return the images and videos that `table` names. The result is empty for a table that cannot be read.

    If any name with an extension (`cat.png`) matches, only such names are returned. Names without one (`cat`) count
    only if at least half of them match a file, since a word in a list of prompts can equal a file's name by chance.
    With `match_folders`, a name may also be that of a folder.
    """
    with_extension = []
    without_extension = []
    candidates_without_extension = 0
    for candidate in read_name_candidates(table, index.extensions):
        files = index.find(candidate.name, near=table, match_folders=match_folders)
        has_extension = candidate.name.lower().endswith(index.extensions)
        if not has_extension:
            candidates_without_extension += 1
        if not files:
            continue

        is_in_other_folder = _is_in_other_folder(candidate.name, files[0], table)
        mention = Mention(files, candidate.split, is_in_other_folder=is_in_other_folder, record=candidate.record)
        if has_extension:
            with_extension.append(mention)
        else:
            without_extension.append(mention)

    if with_extension:
        return with_extension

    is_list_of_names = 2 * len(without_extension) >= candidates_without_extension
    return without_extension if is_list_of_names else []


def _is_in_other_folder(name: str, file: Path, table: Path) -> bool:
    """Return whether the path `name`, written in `table`, puts `file` in a different folder than it is really in.

    For example, `val2017/1.png` matches `train2017/1.png` by its name alone, and probably means another file.
    """
    parts = split_written_path(name)
    if len(parts) == 1:
        return False

    # The last part is the file, with or without its extension, or else the file's folder.
    local_path = Path(fold_case(os.path.abspath(file)))
    if parts[-1] not in (local_path.name, local_path.stem):
        local_path = local_path.parent
    if local_path.parent.name == parts[-2]:
        return False

    # The written folder may be a symbolic link to the real one.
    written_path = table.parent / name
    return not (os.path.exists(written_path) and written_path.samefile(file))
