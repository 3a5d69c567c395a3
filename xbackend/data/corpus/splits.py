"""Which split a file belongs to, by its name and its folders' names. Ambiguous names give the file a doubt."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from xbackend.data.corpus.formats import FORMAT_ENDINGS, Format, bare_name, ending
from xbackend.data.corpus.walk import Found, total_size
from xbackend.data.split_names import TRAIN, Name, read_name

SHARD = re.compile(r"(?P<series>.*?)(?P<number>\d+)[-_]of[-_](?P<count>\d+)")
#: What people call the data that they then cut into splits.
_WORDS_FOR_THE_WHOLE = {"all", "full", "whole", "complete", "combined", "merged", "total", "corpus", "input", "raw"}
_WORDS_FOR_THE_WHOLE |= {"source", "original", "全部", "全量", "原始"}
#: Titles have no use for these words, as they have for `test` or `training`.
_JARGON = {"val", "valid", "validation", "heldout", "holdout", "eval", "tst"}
#: As in the hub's `train-00000-of-00002-1f0c9e`.
_HASH_AFTER_A_SHARD = re.compile(r"(\d-of-\d+)-[0-9a-f]{6,}$")
#: A word that ends like the name of a split, as `blindtest` does, and is no ordinary English word.
_ENDS_LIKE_A_SPLIT = re.compile(r"(?!(?:la|con|pro|grea|fas|shor)test$).+(?:test|valid|dev)|test.{1,2}")
_TRAIN_AT_THE_END = re.compile(r"([a-z]{3,})train(?![a-z])")

_MAY_BE_A_SUBJECT = "may be held-out data, or only be named like it"
_MAY_BE_THE_WHOLE = "is in none of the splits beside it, and may be more data, or what they were cut from"
_OUTWEIGHS_TRAINING = "is named like held-out data, but such files are most of the corpus"


@dataclass(frozen=True)
class _Entry:
    """A file or folder, as a member of its parent folder."""

    parent: PurePath
    name: Name
    is_folder: bool

    @property
    def is_plain(self) -> bool:
        return not self.name.other_words

    @property
    def is_named_like_the_whole(self) -> bool:
        """`data` and `trainval` are, and `2019` is not."""
        return set(self.name.other_words) <= _WORDS_FOR_THE_WHOLE and self.name.has_words


class _Folder:
    """The names in one folder, which tell `wiki_test` beside `wiki_train` from `unit_test_code` beside `books`."""

    def __init__(self, entries: set[_Entry]) -> None:
        self._splits_by_subject: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
        for entry in entries:
            self._splits_by_subject[entry.name.other_words].add(entry.name.split)
        labelled = [entry for entry in entries if entry.name.split]
        training = [entry for entry in labelled if entry.name.split == TRAIN]
        held_out = [entry for entry in labelled if entry.name.split != TRAIN]
        has_training = any(entry.is_plain or "train" in entry.name.split_words for entry in training)
        has_subjects = any(not entry.name.split and not entry.is_named_like_the_whole for entry in entries)
        self._has_only_splits = has_training and bool(held_out) and not has_subjects
        self._has_plain_split = any(entry.is_plain for entry in labelled)

    def is_split(self, entry: _Entry) -> bool:
        if entry.name.split is None:
            return False
        has_twin = len(self._splits_by_subject[entry.name.other_words]) > 1
        is_counterpart = entry.name.split == TRAIN and self._has_plain_split
        return entry.is_plain or has_twin or is_counterpart or self._has_only_splits

    def may_be_the_whole(self, entry: _Entry) -> bool:
        """As `all` is, or `wiki` beside `wiki_train`."""
        is_twin = not entry.is_plain and TRAIN in self._splits_by_subject[entry.name.other_words]
        return is_twin or entry.is_named_like_the_whole


def assign_splits(files: Sequence[Found]) -> list[str]:
    """Gives each file a split, or leaves it out. Returns warnings."""
    routes = _routes(files)
    entries: dict[PurePath, set[_Entry]] = defaultdict(set)
    for route in routes:
        for entry in route:
            entries[entry.parent].add(entry)
    folders = {parent: _Folder(own) for parent, own in entries.items()}

    data_sets: dict[PurePath, list[Found]] = defaultdict(list)
    titles = []
    for file, route in zip(files, routes, strict=True):
        deciding = _deciding_entry([entry for entry in route if folders[entry.parent].is_split(entry)])
        suspects = [entry for entry in route if entry.name.split not in (None, TRAIN)]
        if deciding:
            file.split = deciding.name.split
            is_hub_layout = deciding.parent.name == "data"  # Its data files stand one folder down.
            data_sets[deciding.parent.parent if is_hub_layout else deciding.parent].append(file)
        elif suspects and _is_text(file) and not any(_JARGON.intersection(one.name.split_words) for one in suspects):
            titles.append(file)  # A text is named for its subject, as `the-turing-test.txt` is.
        elif suspects:
            file.split = suspects[-1].name.split
            file.doubt = _MAY_BE_A_SUBJECT

    unlabelled_under = Counter(folder for file in files if file.split is None for folder in file.name.parents)
    complete = {folder for folder, own in data_sets.items() if _is_complete(own, unlabelled_under[folder])}
    titles += _lookalikes_beside_training(files)
    is_sharded = any(map(_is_training_shard, files))
    for file, route in zip(files, routes, strict=True):
        if file.split:
            continue
        if complete.isdisjoint(file.name.parents):
            file.split = TRAIN
            file.is_unlabelled = True
            continue
        file.left_out = "in none of the data set's splits"
        is_another_split = is_sharded and SHARD.match(file.name.name)
        beside_the_splits = [entry for entry in route if entry.parent in complete and not _is_data_folder(entry)]
        if not is_another_split and not any(folders[one.parent].may_be_the_whole(one) for one in beside_the_splits):
            file.doubt = _MAY_BE_THE_WHOLE
    _doubt_a_held_out_majority(files)
    return _warnings_of_titles([file for file in titles if file.split == TRAIN])


def _lookalikes_beside_training(files: Sequence[Found]) -> list[Found]:
    """Return the files of no split that lie beside a training split and have a word such as `blindtest`."""
    training_folders = {file.name.parent for file in files if file.split == TRAIN}
    lookalikes = []
    for file in files:
        if file.split is None and file.name.parent in training_folders:
            words = read_name(bare_name(file.name)).other_words
            if any(_ENDS_LIKE_A_SPLIT.fullmatch(word) for word in words):
                lookalikes.append(file)
    return lookalikes


def without_hash(name: str) -> str:
    return _HASH_AFTER_A_SHARD.sub(r"\1", name)


def _routes(files: Sequence[Found]) -> list[list[_Entry]]:
    """For each file, the entries from its outermost folder to itself."""
    subjects = {match[1] for file in files for match in _TRAIN_AT_THE_END.finditer(str(file.name))}
    names: dict[str, Name] = {}
    routes = []
    for file in files:
        folders = file.name.parent.parts
        parts = list(folders)
        if ending(file.name) != ".md":  # `training.md` and `testing.md` are pages of a manual.
            parts.append(without_hash(bare_name(file.name)))
        for part in parts:
            if part not in names:
                names[part] = _read_joined_name(part, subjects)
        routes.append(
            [_Entry(PurePath(*parts[:depth]), names[part], depth < len(folders)) for depth, part in enumerate(parts)]
        )
    return routes


def _read_joined_name(part: str, subjects: set[str]) -> Name:
    """`wikitest` is two words where `wikitrain` has shown `wiki` to be a subject."""
    name = read_name(part)
    for subject in sorted(subjects):
        if name.split is None and part.startswith(subject):
            parted = read_name(f"{subject} {part.removeprefix(subject)}")
            if parted.split:
                return parted
    return name


def _deciding_entry(splits: Sequence[_Entry]) -> _Entry | None:
    """A plainly held-out folder, or else the innermost."""
    held_out_folders = [one for one in splits if one.is_folder and one.is_plain and one.name.split != TRAIN]
    return next(iter([*held_out_folders, *reversed(splits)]), None)


def _is_text(file: Found) -> bool:
    return FORMAT_ENDINGS.get(ending(file.name)) is Format.TEXT


def _is_data_folder(entry: _Entry) -> bool:
    return entry.is_folder and entry.is_plain


def _is_training_shard(file: Found) -> bool:
    return file.split == TRAIN and SHARD.match(file.name.name) is not None


def _is_complete(labelled: Sequence[Found], others: int) -> bool:
    """Whether these splits make up a data set, so that a file beside them may be the one that they were cut from."""
    training = [file for file in labelled if file.split == TRAIN]
    if any(file.name.parent.name == "data" and _is_training_shard(file) for file in training):
        return True
    if all(map(_is_text, labelled)) and others > len(labelled):
        return False  # A collection of texts, some of which happen to have such names.
    return 0 < len(training) < len(labelled)


def _doubt_a_held_out_majority(files: Sequence[Found]) -> None:
    """With no training split by name, a large `dev` folder is as likely the corpus itself."""
    training = [file for file in files if file.split == TRAIN]
    held_out = [file for file in files if file.split not in (None, TRAIN)]
    if not training or not all(file.is_unlabelled for file in training):
        return
    if total_size(held_out) > 2.5 * total_size(training):
        for file in held_out:
            file.doubt = file.doubt or _OUTWEIGHS_TRAINING


def _warnings_of_titles(files: Sequence[Found]) -> list[str]:
    if not files:
        return []
    more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return [f"{files[0].name}{more}: trained on, in spite of a word in the name. If it is held out, set eval.path"]
