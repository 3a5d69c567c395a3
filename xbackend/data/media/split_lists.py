"""Applies the split lists in a data folder, such as `test.txt` or `splits.json`, to the folder's rows.

`listing` calls `apply_split_lists` with the rows (files with captions) and with every file in the folder
(`FolderEntry`). A "table" is any text, JSON or Parquet file there that was not already read for captions. A `Mention`
is a name in a table, resolved to the matching files. "Held out" means reserved for validation or testing; the two are
not distinguished here, and `TEST` stands for both.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.data.media.caption_text import read_record_captions
from xbackend.data.media.file_index import MediaIndex
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.mentions import TABLE_EXTENSIONS, Mention, read_mentions
from xbackend.data.media.rows import ListingLog, MediaRow
from xbackend.data.media.walk import FolderEntry
from xbackend.data.split_names import TEST, TRAIN, split_mentioned_in, split_named_exactly
from xbackend.job.schema import Data

#: Words that are ignored in the name of a list, so that `testlist01` and `val_ids` are read like `test` and `val`.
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
class _SplitLists:
    """What the tables of a folder say of its images and videos, whose paths are normalised."""

    held_out: set[str] = field(default_factory=set)
    for_training: set[str] = field(default_factory=set)
    #: Files that match a held-out list by name only, as `train2017/1.png` matches `val2017/1.png`. They are trained on.
    in_other_folder: set[str] = field(default_factory=set)
    #: Files that a table such as `validation.json` names with a prompt for generating samples. They may be trained on.
    with_sampling_prompt: set[str] = field(default_factory=set)
    #: The tables that give files to a split.
    tables_read: list[Path] = field(default_factory=list)
    #: The tables that name files for some other purpose.
    tables_unread: list[Path] = field(default_factory=list)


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

    in_held_out_folders = {entry.path for entry in entries if entry.is_held_out}
    captions_by_file = {os.path.normpath(row.file): row.captions for row in rows}
    lists = _read_tables(tables, index, in_held_out_folders, captions_by_file=captions_by_file)
    if data.folder_manifests:
        for table in lists.tables_unread:
            log.warnings.add(_UNREAD_TABLES, table)
    if not data.named_splits:
        return rows

    log.split_lists_read.update(map(str, lists.tables_read))
    for file in sorted(lists.held_out & lists.for_training):
        log.warnings.add(_IN_BOTH_SPLITS, file)

    marked_rows = []
    for row in rows:
        path = os.path.normpath(row.file)
        if path in lists.held_out:
            row = replace(row, is_held_out=True)

        warning = None if row.is_held_out else _choose_training_warning(path, lists)
        if warning:
            log.warnings.add(warning, row.file)
        marked_rows.append(row)
    return marked_rows


def _choose_training_warning(path: str, lists: _SplitLists) -> str | None:
    """Return the warning for a file that is trained on although the lists suggest otherwise, or None."""
    if path in lists.for_training:
        return None
    if path in lists.in_other_folder:
        return _LISTED_IN_OTHER_FOLDER
    if path in lists.with_sampling_prompt:
        return _HAS_SAMPLING_PROMPT
    return _IN_NO_SPLIT if lists.for_training else None


def _may_list_files(entry: FolderEntry, index: MediaIndex) -> bool:
    """Return whether `entry` may be a list or a table of images and videos."""
    is_bare_split_name = not entry.extension and split_mentioned_in(entry.path.name) is not None
    if entry.extension not in TABLE_EXTENSIONS and not is_bare_split_name:
        return False
    if index.is_sidecar(entry.path):
        return False

    # A table among held-out pictures describes those, and they are held out already.
    return not entry.is_held_out or not index.has_media_below(entry.path.parent)


def _read_tables(
    tables: Sequence[FolderEntry],
    index: MediaIndex,
    in_held_out_folders: set[Path],
    *,
    captions_by_file: Mapping[str, Sequence[str]],
) -> _SplitLists:
    """Collect the split that each table assigns to the files that it names.

    The split comes from the table's content (`a.png,train`), or else its folder (`splits/val/list.txt`), or else its
    name (`val.txt`). The content counts only if it assigns at least one file to training.

    Args:
        tables: The files that may be split lists.
        index: Looks up the folder's images and videos by name.
        in_held_out_folders: The files below a folder such as `val/`, which are held out already.
        captions_by_file: Each file's own captions, to distinguish them from prompts for sampling.
    """
    lists = _SplitLists()
    table_names = [_strip_filler_words(table.path) for table in tables]
    names_of_splits = list(filter(split_mentioned_in, table_names))

    for table in tables:
        split_by_name = _infer_split_from_name(table.path, names_of_splits)
        table_split = _infer_split_from_folder(table, index) or split_by_name

        mentions = read_mentions(table.path, index)
        if split_by_name and not mentions:
            # The lists of a data set of frames name a folder for each video.
            mentions = read_mentions(table.path, index, match_folders=True)

        # A lone word such as `test` in a row may be a class or a caption. Beside `train`, it is a split.
        has_split_field = any(mention.split == TRAIN for mention in mentions)
        for mention in mentions:
            split = mention.split if has_split_field else table_split
            if split == TRAIN:
                trained = set(mention.files) - in_held_out_folders
                lists.for_training.update(map(os.path.normpath, trained))
            elif split:
                _record_held_out_mention(
                    lists,
                    mention,
                    in_held_out_folders=in_held_out_folders,
                    captions_by_file=captions_by_file,
                    has_split_field=has_split_field,
                )

        if mentions and (table_split or has_split_field):
            lists.tables_read.append(table.path)
        elif mentions and "trainval" not in table.path.stem.lower():  # That list only joins two others.
            lists.tables_unread.append(table.path)

    # A list of training files resolves the ambiguous prompts: the files that it lacks are held out.
    if lists.for_training:
        lists.held_out |= lists.with_sampling_prompt - lists.for_training
    return lists


def _record_held_out_mention(
    lists: _SplitLists,
    mention: Mention,
    *,
    in_held_out_folders: set[Path],
    captions_by_file: Mapping[str, Sequence[str]],
    has_split_field: bool,
) -> None:
    """Add the files of a held-out `mention` to `lists.held_out`, or to one of the two sets of uncertain files.

    `has_split_field` says that the table's content assigned the split, which rules out a table of sampling prompts.
    """
    # If both `train/1.png` and `test/1.png` match the name `1.png`, the second is meant.
    files = in_held_out_folders.intersection(mention.files) or mention.files
    for path in map(os.path.normpath, files):
        if mention.is_in_other_folder:
            lists.in_other_folder.add(path)
        elif not has_split_field and _may_be_for_sampling(mention, captions_by_file.get(path, ())):
            lists.with_sampling_prompt.add(path)
        else:
            lists.held_out.add(path)


def _may_be_for_sampling(mention: Mention, own_captions: Sequence[str]) -> bool:
    """Return whether a file is named beside settings for sampling, or beside a prompt that is not its own caption."""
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
