"""Reads the lists and tables in a folder that hold files out, such as `test.txt` or `splits.json`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.mentions import TABLE_ENDINGS, MediaIndex, read_mentions
from xbackend.data.media.walk import Found
from xbackend.data.split_names import TEST, TRAIN, plain_split, split_named

#: These words leave the name of a list as plain as it was, as in `testlist01` or `val_ids`.
_LIST_WORDS = re.compile(r"list|(?<![a-z])(?:ids?|files?|(?:file)?names?|paths?|labels?|meta(?:data)?)(?![a-z])", re.I)


@dataclass
class SplitLists:
    """What the tables of a folder say of its files. All paths of images and videos are normalised."""

    held_out: set[str] = field(default_factory=set)
    for_training: set[str] = field(default_factory=set)
    #: The tables that give files to a split.
    tables_read: list[Path] = field(default_factory=list)
    #: The tables that name files for some other purpose.
    tables_unread: list[Path] = field(default_factory=list)


def find_tables(files: Sequence[Found], index: MediaIndex) -> list[Found]:
    """Return those of `files` that may be lists or tables of images and videos."""
    tables = []
    for found in files:
        ending = found.file.suffix.lower()
        is_table = ending in TABLE_ENDINGS or (not ending and split_named(found.file.name))
        if not is_table or index.is_sidecar(found.file):
            continue

        # A table among held-out pictures describes those, and they are held out already.
        if not found.is_held_out or not index.has_media_below(found.file.parent):
            tables.append(found)
    return tables


def read_split_lists(tables: Sequence[Found], files: Sequence[Found], index: MediaIndex) -> SplitLists:
    """Find the split that each of `tables` gives to any of `files`, by the table's name or by its content."""
    lists = SplitLists()
    in_held_out_folders = {found.file for found in files if found.is_held_out}
    split_names = list(filter(split_named, (_bare_name(found.file) for found in tables)))

    for found in tables:
        table = found.file
        table_split = _split_by_name(table, split_names)
        mentions = read_mentions(table, index)
        if table_split and not mentions:
            # The lists of a data set of frames name a folder for each video.
            mentions = read_mentions(table, index, finds_folders=True)
        if found.is_held_out:
            table_split = TEST
        elif not table_split and plain_split(table.parent.name) == TRAIN and not index.has_media_below(table.parent):
            table_split = TRAIN

        # A lone word such as `test` may be a class or a caption. Beside `train`, it is a split.
        has_split_field = any(mention.split == TRAIN for mention in mentions)
        for mention in mentions:
            split = mention.split if has_split_field else table_split
            if split == TRAIN:
                lists.for_training.update(map(os.path.normpath, mention.files))
            elif split:
                # Where `train/1.png` and `test/1.png` both fit the name `1.png`, the second is meant.
                meant = in_held_out_folders.intersection(mention.files) or mention.files
                lists.held_out.update(map(os.path.normpath, meant))

        if mentions and (table_split or has_split_field):
            lists.tables_read.append(table)
        elif mentions and not _is_union_of_splits(table):
            lists.tables_unread.append(table)

    lists.for_training -= set(map(os.path.normpath, in_held_out_folders))
    return lists


def _bare_name(table: Path) -> str:
    return _LIST_WORDS.sub(" ", table.stem)


def _split_by_name(table: Path, other_names: Sequence[str]) -> str | None:
    """Return TRAIN or TEST for a table that is named as a list of training or of held-out files."""
    name = _bare_name(table)
    if split_named(name) == TRAIN:
        return TRAIN
    if is_held_out(name, other_names):
        return TEST
    return None


def _is_union_of_splits(table: Path) -> bool:
    return "trainval" in table.stem.lower()
