"""Which split a file belongs to, by the words in its name and its folders' names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from xbackend.data.corpus.formats import FORMAT_ENDINGS, Format, bare_name, ending
from xbackend.data.corpus.walk import Found

TRAIN = "training"
VALIDATION = "validation"
TEST = "test"
SPLITS = (TRAIN, VALIDATION, TEST)
#: The words of the `datasets` library, and two more. They stand here since plain text needs no such library.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val", "heldout", "holdout"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
#: These leave the name of a split as plain as it was, as in `test_set` or `valid-00001-of-00002`.
_FILLERS = ("data", "dataset", "set", "split", "part", "shard", "of")
_WORD = re.compile("[^-._ 0-9]+")
SHARD = re.compile(r"(?P<series>.*?)(?P<number>\d+)[-_]of[-_](?P<count>\d+)")


def _words(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def split_named(name: str) -> str | None:
    """The split that a name speaks of, if it speaks of exactly one."""
    splits = {_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 else None


@dataclass(frozen=True)
class _Mention:
    """A file's or folder's name that speaks of a split."""

    split: str
    #: The folder that has this file or folder.
    parent: PurePath
    #: The name's other words.
    rest: tuple[str, ...]
    is_folder: bool


def _own_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _SPLIT_OF_WORD and word not in _FILLERS)


def _mentions(name: PurePath) -> list[_Mention]:
    """From the outermost folder to the file."""
    parts = list(name.parent.parts)
    if ending(name) != ".md":  # `training.md` and `testing.md` are pages of a manual.
        parts.append(bare_name(name))
    mentions = []
    for depth, part in enumerate(parts):
        split = split_named(part)
        if split:
            is_folder = depth < len(name.parent.parts)
            mentions.append(_Mention(split, PurePath(*parts[:depth]), _own_words(part), is_folder))
    return mentions


def _is_text(file: Found) -> bool:
    return FORMAT_ENDINGS.get(ending(file.name)) is Format.TEXT


def _deciding_mentions(files: Sequence[Found]) -> list[_Mention | None]:
    """For each file, the name that gives it a split: a plainly held-out folder, or else the innermost."""
    mentions = [_mentions(file.name) for file in files]
    twins: dict[tuple[PurePath, tuple[str, ...]], set[str | None]] = defaultdict(set)
    for file, own in zip(files, mentions, strict=True):
        for mention in own:
            twins[mention.parent, mention.rest].add(mention.split)
        if not own:
            twins[file.name.parent, _own_words(bare_name(file.name))].add(None)

    def has_a_twin(mention: _Mention) -> bool:
        return len(twins[mention.parent, mention.rest]) > 1 or TRAIN in twins[mention.parent, ()]

    deciding: list[_Mention | None] = []
    for file, own in zip(files, mentions, strict=True):
        if _is_text(file):
            # A text file is named for its subject: `the-turing-test.txt` is no split, unless it has a twin in another.
            own = [one for one in own if not one.rest or has_a_twin(one)]
        held_out_folders = [one for one in own if one.is_folder and one.split != TRAIN and not one.rest]
        deciding.append(next(iter([*held_out_folders, *reversed(own)]), None))
    return deciding


def assign_splits(files: Sequence[Found]) -> None:
    """Gives each file a split, or leaves it out."""
    data_sets: dict[PurePath, list[Found]] = defaultdict(list)
    for file, mention in zip(files, _deciding_mentions(files), strict=True):
        if mention:
            file.split = mention.split
            is_hub_layout = mention.parent.name == "data"  # Its data files stand one folder down.
            data_sets[mention.parent.parent if is_hub_layout else mention.parent].append(file)

    unlabelled = [file for file in files if file.split is None]
    unlabelled_under = Counter(folder for file in unlabelled for folder in file.name.parents)
    complete = {folder for folder, own in data_sets.items() if _is_complete(own, unlabelled_under[folder])}
    for file in unlabelled:
        if complete.intersection(file.name.parents):
            file.left_out = "in none of the data set's splits"
        else:
            file.split = TRAIN
            file.is_unlabelled = True


def _is_complete(labelled: Sequence[Found], others: int) -> bool:
    """Whether these splits are all of a data set. A file beside them is then often the one that they were cut from."""
    training = [file for file in labelled if file.split == TRAIN]
    if any(file.name.parent.name == "data" and SHARD.match(file.name.name) for file in training):
        return True
    if all(map(_is_text, labelled)) and others > len(labelled):
        return False  # A collection of texts, some of which happen to have such names.
    return 0 < len(training) < len(labelled)
