"""Reads the lists and tables in a folder that hold files out, such as `test.txt` or `splits.json`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.data.media.caption_text import captions_of_record
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.mentions import TABLE_ENDINGS, MediaIndex, Mention, read_mentions
from xbackend.data.media.rows import ListingLog, Row
from xbackend.data.media.walk import FolderEntry
from xbackend.data.split_names import TEST, TRAIN, split_mentioned_in, split_named_exactly
from xbackend.job.schema import Data

#: These words leave the name of a list as plain as it was, as in `testlist01` or `val_ids`.
_LIST_WORDS = re.compile(r"list|(?<![a-z])(?:ids?|files?|(?:file)?names?|paths?|labels?|meta(?:data)?)(?![a-z])", re.I)
#: A record with one of these keys asks for a sample to be generated.
_SAMPLING_KEYS = ("num_inference_steps", "guidance_scale", "negative_prompt")

_IN_BOTH_SPLITS = "{} are listed both for training and as held out, and are not trained on"
_IN_NO_SPLIT = (
    "{} are trained on, though the folder's list of training files does not name them. To train on that list alone, "
    "name it in data.path"
)
_NAMESAKES = (
    "{} are trained on, though a list of held-out files has their names, since it puts them in another folder. If it "
    "means these files, write their paths from the list's own folder"
)
_PROMPTED = (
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
    #: The files of which a list of held-out files has the name, but in another folder.
    namesakes: set[str] = field(default_factory=set)
    #: The files that a table for a held-out split names beside a prompt which may be for sampling.
    prompted: set[str] = field(default_factory=set)
    #: The tables that give files to a split.
    tables_read: list[Path] = field(default_factory=list)
    #: The tables that name files for some other purpose.
    tables_unread: list[Path] = field(default_factory=list)


def apply_split_lists(
    rows: list[Row], root: Path, entries: Sequence[FolderEntry], *, data: Data, log: ListingLog
) -> list[Row]:
    """Mark the rows that a table among the `entries` below `root` holds out. Warn of other tables that name files."""
    index = MediaIndex(root, [entry.path for entry in entries])
    unread = [entry for entry in entries if str(entry.path) not in log.texts_read]
    tables = [entry for entry in unread if _may_list_files(entry, index)]
    if not tables:
        return rows

    in_held_out_folders = {entry.path for entry in entries if entry.is_held_out}
    captions_by_file = {os.path.normpath(row.file): row.captions for row in rows}
    lists = _read_tables(tables, index, in_held_out_folders, captions_by_file=captions_by_file)
    if data.folder_manifests:
        for table in lists.tables_unread:
            log.doubts.add(_UNREAD_TABLES, table)
    if not data.named_splits:
        return rows

    log.split_lists_read.update(map(str, lists.tables_read))
    for file in sorted(lists.held_out & lists.for_training):
        log.doubts.add(_IN_BOTH_SPLITS, file)

    marked_rows = []
    for row in rows:
        path = os.path.normpath(row.file)
        if path in lists.held_out:
            row = replace(row, is_held_out=True)

        doubt = None if row.is_held_out else _doubt_about_training(path, lists)
        if doubt:
            log.doubts.add(doubt, row.file)
        marked_rows.append(row)
    return marked_rows


def _doubt_about_training(path: str, lists: _SplitLists) -> str | None:
    """Return why a file that is not held out may not be meant for training, or None if nothing suggests that."""
    if path in lists.for_training:
        return None
    if path in lists.namesakes:
        return _NAMESAKES
    if path in lists.prompted:
        return _PROMPTED
    return _IN_NO_SPLIT if lists.for_training else None


def _may_list_files(entry: FolderEntry, index: MediaIndex) -> bool:
    """Return whether `entry` may be a list or a table of images and videos."""
    is_bare_split_name = not entry.ending and split_mentioned_in(entry.path.name) is not None
    if entry.ending not in TABLE_ENDINGS and not is_bare_split_name:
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
    """Find the split that each table gives to the files that it names, by its content, its name or its folder."""
    lists = _SplitLists()
    table_names = [_bare_name(table.path) for table in tables]
    names_of_splits = list(filter(split_mentioned_in, table_names))

    for table in tables:
        split_by_name = _split_by_name(table.path, names_of_splits)
        table_split = _split_by_folder(table, index) or split_by_name

        mentions = read_mentions(table.path, index)
        if split_by_name and not mentions:
            # The lists of a data set of frames name a folder for each video.
            mentions = read_mentions(table.path, index, finds_folders=True)

        # A lone word such as `test` in a row may be a class or a caption. Beside `train`, it is a split.
        has_split_field = any(mention.split == TRAIN for mention in mentions)
        for mention in mentions:
            split = mention.split if has_split_field else table_split
            if split == TRAIN:
                trained = set(mention.files) - in_held_out_folders
                lists.for_training.update(map(os.path.normpath, trained))
            elif split:
                # Where `train/1.png` and `test/1.png` both fit the name `1.png`, the second is meant.
                named = in_held_out_folders.intersection(mention.files) or mention.files
                for path in map(os.path.normpath, named):
                    if mention.is_in_other_folder:
                        lists.namesakes.add(path)
                    elif not has_split_field and _may_be_for_sampling(mention, captions_by_file.get(path, ())):
                        lists.prompted.add(path)
                    else:
                        lists.held_out.add(path)

        if mentions and (table_split or has_split_field):
            lists.tables_read.append(table.path)
        elif mentions and "trainval" not in table.path.stem.lower():  # That list only joins two others.
            lists.tables_unread.append(table.path)

    # A list of training files settles the doubt about a prompt: the files that it lacks are held out.
    if lists.for_training:
        lists.held_out |= lists.prompted - lists.for_training
    return lists


def _may_be_for_sampling(mention: Mention, own_captions: Sequence[str]) -> bool:
    """Return whether a file is named beside settings for sampling, or beside a prompt that is not its own caption."""
    if mention.record is None:
        return False
    if any(key in mention.record for key in _SAMPLING_KEYS):
        return True

    prompts = captions_of_record(mention.record)
    return bool(prompts and own_captions) and set(prompts).isdisjoint(own_captions)


def _bare_name(table: Path) -> str:
    return _LIST_WORDS.sub(" ", table.stem)


def _split_by_name(table: Path, other_names: Sequence[str]) -> str | None:
    """Return TRAIN or TEST for a table that is named as a list of training or of held-out files."""
    name = _bare_name(table)
    if split_mentioned_in(name) == TRAIN:
        return TRAIN
    if is_held_out(name, other_names):
        return TEST
    return None


def _split_by_folder(table: FolderEntry, index: MediaIndex) -> str | None:
    """Return TRAIN or TEST for a table such as `splits/val/list.txt`, whose folder holds no pictures."""
    if table.is_held_out:
        return TEST

    folder = table.path.parent
    if split_named_exactly(folder.name) == TRAIN and not index.has_media_below(folder):
        return TRAIN
    return None
