"""Reads split lists: files in a corpus that assign its other files to the training, validation or test split.

A split list is either a text file named after a split, such as `val.txt` with one file name per line, or a table with a
split for each file, such as `splits.json` or `metadata.csv`. The parsing is shared with the media reader.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.data.corpus.corpus_file import CorpusFile, format_file_names
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import Format
from xbackend.data.corpus.previews import read_first_lines
from xbackend.data.media.file_index import MediaIndex
from xbackend.data.media.mentions import TABLE_EXTENSIONS, read_mentions
from xbackend.data.split_names import TEST, TRAIN, VALIDATION, split_mentioned_in, split_named_exactly

#: Matches the names of lists that cover several splits, such as `splits.txt` or `trainval.txt`.
_SPLITS_IN_NAME = re.compile(r"split|partition|trainval", re.IGNORECASE)
#: Captures a line's first field without trailing numbers: `docs/a` in both `docs/a,train` and `docs/a 1`.
_FIRST_FIELD = re.compile(r"(?P<name>[^\t,;|]*?)(?: +-?[\d.]+)* *(?:[\t,;|]|$)")
_WORD_SEPARATOR = re.compile(r"""[\s,;|"'\[\]{}]+""")
#: A line that names a file has at most this many words. A longer one is a sentence, even if it mentions a file.
_MAX_WORDS_IN_LINE = 4


@dataclass
class ListedSplits:
    """What all the split lists of a corpus say about its data files."""

    #: The splits that each listed file is assigned to. Lists can disagree, so a file may have several.
    splits_by_path: dict[Path, set[str]] = field(default_factory=dict)
    #: The files that match a held-out entry by base name only, as `docs/a.txt` matches `other/a.txt`. The entry
    #: probably means a different file, so these get a warning and are not held out.
    base_name_matches: set[Path] = field(default_factory=set)
    #: The split lists themselves, which must not be trained on.
    list_files: set[CorpusFile] = field(default_factory=set)

    def split_of(self, file: CorpusFile) -> str | None:
        """Return the file's split, or None if no list has it. If lists disagree, test wins, and then validation."""
        splits = self.splits_by_path.get(file.path, set())
        for split in (TEST, VALIDATION, TRAIN):
            if split in splits:
                return split
        return None


def read_split_lists(files: Sequence[CorpusFile], data_files: Sequence[CorpusFile], reader: Reader) -> ListedSplits:
    """Find the split lists among `files`, and return the splits that they assign to `data_files`.

    If any entry of a list states the training split, each entry's own split is used. Otherwise all entries get the
    split in the list's name.
    """
    candidates = [file for file in files if _may_be_list(file, reader)]
    if not candidates:
        return ListedSplits()

    listable = [file for file in data_files if not _is_named_like_list(file)]
    extensions = {file.path.suffix.lower() for file in listable} - {""}
    if not extensions:
        return ListedSplits()
    # The index finds files by any trailing part of their path, with or without the extension.
    index = MediaIndex(Path(), [file.path for file in listable], extensions=tuple(sorted(extensions)))
    held_out_by_name = {file.path for file in listable if file.is_named_held_out}

    listed = ListedSplits()
    for table in candidates:
        if table.format_by_name is Format.TEXT and not _starts_with_file_names(table, index, reader.encoding):
            continue
        # Each mention is one entry of the list, with the files that it matches and the split that it states, if any.
        mentions = read_mentions(table.path, index)

        # A value such as `test` may be a class label. It counts as a split only if `train` occurs in the list too.
        has_split_field = any(mention.split == TRAIN for mention in mentions)
        split_of_table = _parse_split_of_list(table)
        if mentions and (has_split_field or split_of_table or table.format_by_name is Format.TEXT):
            listed.list_files.add(table)

        for mention in mentions:
            split = mention.split if has_split_field else split_of_table
            if split is None:
                continue
            paths = _disambiguate(set(mention.files), split, held_out_by_name)
            if split != TRAIN and mention.is_in_other_folder:
                listed.base_name_matches.update(paths)
                continue
            for path in paths:
                listed.splits_by_path.setdefault(path, set()).add(split)
    return listed


def _disambiguate(matches: set[Path], split: str, held_out_by_name: set[Path]) -> set[Path]:
    """Return which of the files that match a list entry the entry means, given the entry's `split`.

    If `1.txt` matches both `train/1.txt` and `test/1.txt`, a training entry means the first, and a held-out entry the
    second. A file in `held_out_by_name` is never returned for training.
    """
    if split == TRAIN:
        return matches - held_out_by_name
    return (matches & held_out_by_name) or matches


def check_for_unlisted_files(files: Sequence[CorpusFile], listed: ListedSplits) -> list[str]:
    """Return warnings about the files that are trained on although no list assigns them to training.

    Such a file is reported if a held-out entry has its base name, or else if the corpus has a list of training files.
    """
    unlisted = [file for file in files if file.split == TRAIN and file.path not in listed.splits_by_path]
    same_name = [file for file in unlisted if file.path in listed.base_name_matches]
    others = [file for file in unlisted if file.path not in listed.base_name_matches]
    has_training_list = any(TRAIN in splits for splits in listed.splits_by_path.values())

    warnings = []
    if same_name:
        warnings.append(
            f"{format_file_names(same_name)}: trained on, though a list of held-out files has the same name in "
            "another folder. If the list means this file, write its path from the list's own folder"
        )
    if others and has_training_list:
        names = format_file_names(others)
        warnings.append(f"{names}: trained on, though the list of training files does not have it")
    return warnings


def _may_be_list(file: CorpusFile, reader: Reader) -> bool:
    """Whether the file may be a split list: a text named like `val.txt`, or JSON or CSV without `data.text_key`."""
    if file.path.suffix.lower() not in TABLE_EXTENSIONS or not file.size:
        return False
    if file.format_by_name in (Format.JSON, Format.CSV):
        return reader.is_missing_text_key(file.path)
    if file.format_by_name is Format.PARQUET:
        return False
    return _parse_split_of_list(file) is not None or _SPLITS_IN_NAME.search(file.stem) is not None


def _is_named_like_list(file: CorpusFile) -> bool:
    """Whether the file is named just like a split, as `train.txt` is.

    Such files are not indexed, since every cell with the word `train` would seem to refer to them.
    """
    return split_named_exactly(file.stem) is not None and not any(map(str.isdigit, file.stem))


def _starts_with_file_names(text: CorpusFile, index: MediaIndex, encoding: str) -> bool:
    """Whether most of the text's first lines are distinct file names.

    Repeats count once, so that a file of the class labels 0 and 1 does not pass for a list of `0.txt` and `1.txt`.
    """
    lines = read_first_lines(text.path, encoding)
    naming_lines = {line for line in lines if _names_a_file(line, text.path, index)}
    return 2 * len(naming_lines) > len(lines)


def _names_a_file(line: str, table: Path, index: MediaIndex) -> bool:
    """Whether a line of `table` refers to another file, as `docs/a`, `docs/a 1` and `test docs/a.txt` do."""
    first_field = _FIRST_FIELD.match(line)
    names = [first_field["name"]] if first_field else []

    words = _WORD_SEPARATOR.split(line)
    if len(words) <= _MAX_WORDS_IN_LINE:
        names += [word for word in words if word.lower().endswith(index.extensions)]
    return any(index.find(name, near=table) not in ([], [table]) for name in names)


def _parse_split_of_list(table: CorpusFile) -> str | None:
    """Return the split that a list is named for, as `val_ids.txt`, `testlist.txt` and `val/files.txt` are."""
    name = table.stem.replace("list", " ")
    if name.strip() in ("", "files", "ids"):
        return split_named_exactly(table.name.parent.name)
    return split_mentioned_in(name)
