"""Which split a file belongs to, by the words in its name and its folders' names."""

import re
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


def _mentions(name: PurePath) -> list[_Mention]:
    """From the outermost folder to the file."""
    parts = [*name.parent.parts, bare_name(name)]
    mentions = []
    for depth, part in enumerate(parts):
        split = split_named(part)
        if split:
            rest = tuple(word for word in _words(part) if word not in _SPLIT_OF_WORD and word not in _FILLERS)
            mentions.append(_Mention(split, PurePath(*parts[:depth]), rest, is_folder=depth < len(parts) - 1))
    return mentions


def assign_splits(files: Sequence[Found]) -> None:
    """Gives each file a split, or leaves it out."""
    mentions = [_mentions(file.name) for file in files]
    splits_of_twins: dict[tuple[PurePath, tuple[str, ...]], set[str]] = {}
    for own in mentions:
        for mention in own:
            splits_of_twins.setdefault((mention.parent, mention.rest), set()).add(mention.split)

    splits_in_folder: dict[PurePath, set[str]] = {}
    complete: set[PurePath] = set()
    for file, own in zip(files, mentions, strict=True):
        if FORMAT_ENDINGS.get(ending(file.name)) is Format.TEXT:
            # A text file is named for its subject: `the-turing-test.txt` is no split, unless it has a twin in another.
            own = [one for one in own if not one.rest or len(splits_of_twins[one.parent, one.rest]) > 1]
        if not own:
            continue
        held_out_folders = [one for one in own if one.is_folder and one.split != TRAIN and not one.rest]
        deciding = held_out_folders[0] if held_out_folders else own[-1]
        file.split = deciding.split
        folder = deciding.parent
        if folder.name == "data":  # The hub's layout, in which a data set's files stand one folder down.
            folder = folder.parent
            if file.split == TRAIN and SHARD.match(file.name.name):
                complete.add(folder)
        splits_in_folder.setdefault(folder, set()).add(file.split)

    # Beside a whole set of splits, a file of none is often the one that they were all cut from.
    complete |= {folder for folder, splits in splits_in_folder.items() if TRAIN in splits and len(splits) > 1}
    for file in files:
        if file.split is None and complete.intersection(file.name.parents):
            file.left_out = "in none of the data set's splits"
        elif file.split is None:
            file.split = TRAIN
