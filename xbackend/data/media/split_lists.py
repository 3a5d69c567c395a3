"""Applies the split lists in a data folder, such as `test.txt` or `splits.json`, to the folder's rows.

Any text, JSON or Parquet file that was not already read for captions may be such a list. Validation and test files are
not distinguished here: both are held out.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.data.media.caption_json import read_record_captions
from xbackend.data.media.file_index import MediaIndex
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.mentions import TABLE_EXTENSIONS, Mention, read_mentions
from xbackend.data.media.rows import ListingLog, MediaRow
from xbackend.data.media.walk import FolderEntry
from xbackend.data.split_names import TEST, TRAIN, split_mentioned_in, split_named_exactly
from xbackend.job.schema import Data

#: Filler words are ignored in the name of a list, so that `testlist01` and `val_ids` are read like `test` and `val`.
_LIST_WORDS = re.compile(r"list|(?<![a-z])(?:ids?|files?|(?:file)?names?|paths?|labels?|meta(?:data)?)(?![a-z])", re.I)
#: A record with one of these keys asks for a sample to be generated.
_SAMPLING_KEYS = ("num_inference_steps", "guidance_scale", "negative_prompt")

_IN_BOTH_SPLITS = "{} are listed both for training and as held out, and are not trained on"
_IN_NO_SPLIT = (
    "{} are trained on, though the folder's list of training files does not name them. To train on that list alone, "
    "name it in data.path"
)
_LISTED_IN_OTHER_FOLDER = (
    "{} are trained on, though a list of held-out files has their names, since it puts them in another folder. If it "
    "means these files, write their paths from the list's own folder"
)
_HAS_SAMPLING_PROMPT = (
    "{} are trained on, though a table that is named for held-out files has them, since it seems to hold prompts to "
    "sample with. To hold them out, list them in val.txt"
)
_UNREAD_TABLES = (
    "{} name images or videos of their folder, but are not read. If one holds captions or says which files to train "
    "on, name it in data.path"
)


@dataclass
class _SplitAssignments:
    """The splits that the tables in a folder assign to its images and videos, by normalised path."""

    held_out: set[str] = field(default_factory=set)
    for_training: set[str] = field(default_factory=set)
    #: Files that match a held-out list by name only, as `train2017/1.png` matches `val2017/1.png`. They are trained on.
    in_other_folder: set[str] = field(default_factory=set)
    #: Files that a table such as `validation.json` names with a prompt for generating samples. They may be trained on.
    with_sampling_prompt: set[str] = field(default_factory=set)
    #: The tables that assign splits.
    tables_read: list[Path] = field(default_factory=list)
    #: The tables that name files but assign no split.
    tables_unread: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _ParsedTable:
    """The files that one table names, and the source of their splits."""

    mentions: list[Mention]
    #: Whether the entries have their own splits, as in `a.png,train`. These take precedence over `split_from_path`.
    has_split_field: bool
    #: TRAIN or TEST if the table's folder (`splits/val/list.txt`) or name (`val.txt`) implies a split for all entries.
    split_from_path: str | None


def apply_split_lists(
    rows: list[MediaRow], root: Path, entries: Sequence[FolderEntry], *, data: Data, log: ListingLog
) -> list[MediaRow]:
    """Return `rows`, with `is_held_out` set on those that a table among the `entries` below `root` holds out.

    A file that is listed for both splits is held out. Warnings are logged for such files, for training files that a
    training list omits, and for tables that name files but assign no split. With `data.named_splits = false`, no row
    changes.
    """
    index = MediaIndex(root, [entry.path for entry in entries])
    unread = [entry for entry in entries if str(entry.path) not in log.text_files_read]
    tables = [entry for entry in unread if _may_list_files(entry, index)]
    if not tables:
        return rows

    assignments = _collect_assignments(tables, index, entries=entries, rows=rows)
    if data.folder_manifests:
        for table in assignments.tables_unread:
            log.warnings.add(_UNREAD_TABLES, table)
    if not data.named_splits:
        return rows

    log.split_lists_read.update(map(str, assignments.tables_read))
    for file in sorted(assignments.held_out & assignments.for_training):
        log.warnings.add(_IN_BOTH_SPLITS, file)

    marked_rows = []
    for row in rows:
        path = os.path.normpath(row.file)
        if path in assignments.held_out:
            row = replace(row, is_held_out=True)

        warning = None if row.is_held_out else _choose_training_warning(path, assignments)
        if warning:
            log.warnings.add(warning, row.file)
        marked_rows.append(row)
    return marked_rows


def _choose_training_warning(path: str, assignments: _SplitAssignments) -> str | None:
    """Return the warning for a file that is trained on although the lists suggest otherwise, or None."""
    if path in assignments.for_training:
        return None
    if path in assignments.in_other_folder:
        return _LISTED_IN_OTHER_FOLDER
    if path in assignments.with_sampling_prompt:
        return _HAS_SAMPLING_PROMPT
    return _IN_NO_SPLIT if assignments.for_training else None


def _may_list_files(entry: FolderEntry, index: MediaIndex) -> bool:
    """Return whether `entry` may be a list or a table of images and videos."""
    is_bare_split_name = not entry.extension and split_mentioned_in(entry.path.name) is not None
    if entry.extension not in TABLE_EXTENSIONS and not is_bare_split_name:
        return False
    if index.is_sidecar(entry.path):
        return False

    # A table inside a folder such as `val/` describes that folder's pictures, which are held out already.
    return not entry.is_held_out or not index.has_media_below(entry.path.parent)


def _parse_table(table: FolderEntry, index: MediaIndex, sibling_names: Sequence[str]) -> _ParsedTable:
    """Read the files that `table` names. `sibling_names` are the names of the folder's tables that mention a split."""
    split_from_name = _infer_split_from_name(table.path, sibling_names)

    mentions = read_mentions(table.path, index)
    if split_from_name and not mentions:
        # A data set of extracted frames has one folder per video, and its lists name those folders.
        mentions = read_mentions(table.path, index, match_folders=True)

    # The word `test` in a row could be a class or a caption. It counts as a split only if another row says `train`.
    return _ParsedTable(
        mentions=mentions,
        has_split_field=any(mention.split == TRAIN for mention in mentions),
        split_from_path=_infer_split_from_folder(table, index) or split_from_name,
    )


def _collect_assignments(
    tables: Sequence[FolderEntry], index: MediaIndex, *, entries: Sequence[FolderEntry], rows: Sequence[MediaRow]
) -> _SplitAssignments:
    """Read all `tables`, and group the files that they name by split.

    Args:
        tables: The files that may be split lists.
        index: Looks up the folder's images and videos by name.
        entries: All files in the folder. Those below a subfolder such as `val/` are held out already.
        rows: The listed files, whose captions are compared with the prompts in the tables.
    """
    already_held_out = {entry.path for entry in entries if entry.is_held_out}
    captions_by_file = {os.path.normpath(row.file): row.captions for row in rows}
    table_names = [_strip_filler_words(table.path) for table in tables]
    sibling_names = [name for name in table_names if split_mentioned_in(name)]

    assignments = _SplitAssignments()
    for entry in tables:
        table = _parse_table(entry, index, sibling_names)
        if not table.mentions:
            continue
        if not table.has_split_field and table.split_from_path is None:
            # `trainval.txt` only concatenates two other lists, so ignoring it needs no warning.
            if "trainval" not in entry.path.stem.lower():
                assignments.tables_unread.append(entry.path)
            continue

        assignments.tables_read.append(entry.path)
        for mention in table.mentions:
            split = mention.split if table.has_split_field else table.split_from_path
            if split is None:
                continue
            if split == TRAIN:
                assignments.for_training.update(map(os.path.normpath, set(mention.files) - already_held_out))
                continue

            # If both `train/1.png` and `test/1.png` match the name `1.png`, a held-out list means the second.
            files = already_held_out.intersection(mention.files) or mention.files
            for path in map(os.path.normpath, files):
                if mention.is_in_other_folder:
                    assignments.in_other_folder.add(path)
                elif not table.has_split_field and _may_be_for_sampling(mention, captions_by_file.get(path, ())):
                    assignments.with_sampling_prompt.add(path)
                else:
                    assignments.held_out.add(path)

    # A training list resolves the ambiguous prompts: the files that it omits are held out.
    if assignments.for_training:
        assignments.held_out |= assignments.with_sampling_prompt - assignments.for_training
    return assignments


def _may_be_for_sampling(mention: Mention, own_captions: Sequence[str]) -> bool:
    """Return whether a file's record has sampling settings, or a prompt that differs from the file's caption."""
    if mention.record is None:
        return False
    if any(key in mention.record for key in _SAMPLING_KEYS):
        return True

    prompts = read_record_captions(mention.record)
    return bool(prompts and own_captions) and set(prompts).isdisjoint(own_captions)


def _strip_filler_words(table: Path) -> str:
    """Return the table's name without its extension and without filler words: `val_ids.txt` gives `val_ `."""
    return _LIST_WORDS.sub(" ", table.stem)


def _infer_split_from_name(table: Path, other_names: Sequence[str]) -> str | None:
    """Return TRAIN or TEST for a table that is named as a list of training or of held-out files."""
    name = _strip_filler_words(table)
    if split_mentioned_in(name) == TRAIN:
        return TRAIN
    if is_held_out(name, other_names):
        return TEST
    return None


def _infer_split_from_folder(table: FolderEntry, index: MediaIndex) -> str | None:
    """Return TRAIN or TEST for a table such as `splits/val/list.txt`, whose folder holds no pictures."""
    if table.is_held_out:
        return TEST

    folder = table.path.parent
    if split_named_exactly(folder.name) == TRAIN and not index.has_media_below(folder):
        return TRAIN
    return None
