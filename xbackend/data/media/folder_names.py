"""Reads what a folder's name says of its files: how often they repeat, and whether they are held out."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.split_names import TRAIN, parse_split_name

_NUMBERED_NAME = re.compile(r"(?P<number>[0-9]+)_(?P<words>.+)")

#: A larger number is a year, a date or a size.
_MOST_REPEATS = 500
_USUAL_SIDES_IN_PIXELS = (256, 360, 384, 480)
#: Cameras name their folders like `100_FUJI`.
_CAMERA_MAKERS = ("FUJI", "PANA")
_REST_OF_DATE = re.compile(r"\d+(?:[-_. ]|$)")
#: A number before one of these is a measure, as in `24_fps`.
_UNIT = re.compile(r"(?:fps|hz|mm|cm|px|p|k|mp|dpi|bits?|secs?|seconds|mins?|frames|deg(?:rees)?|stars?)(?:[-_. ]|$)")
#: Fewer folders than this may be numbered 1, 2, ... by chance.
_SHORTEST_SEQUENCE = 3

#: With these, the name of a split says no more than it does alone, as in `test_images`.
_MEDIA_WORDS = frozenset(("images", "image", "imgs", "img", "videos", "video", "clips", "pics", "图片", "视频"))


@dataclass(frozen=True)
class Concept:
    """The meaning of a folder that is named as kohya's trainers name them, such as `10_ohwx woman`."""

    repeats: int
    #: The caption of a file that has none.
    words: str


def is_numbered(name: str) -> bool:
    return _NUMBERED_NAME.fullmatch(name) is not None


def read_concept(folder: Path, siblings: Collection[str]) -> Concept | None:
    """Return the concept in the name of `folder`, or None if that has no number, or one that is no count of repeats.

    `siblings` are the names of the folders beside it.
    """
    name = _NUMBERED_NAME.fullmatch(folder.name)
    if not name:
        return None
    number = int(name["number"])
    words = name["words"]

    if number > _MOST_REPEATS or number in _USUAL_SIDES_IN_PIXELS:
        return None
    if _REST_OF_DATE.match(words) or _UNIT.match(words.lower()):
        return None
    if words in _CAMERA_MAKERS or folder.parent.name == "DCIM":
        return None
    if _are_in_sequence({folder.name, *siblings}):
        return None
    return Concept(repeats=number, words=words)


def _are_in_sequence(names: set[str]) -> bool:
    """Return whether numbers put the folders in order, as in `01_intro`, or in `1_intro`, `2_talk` and `3_end`."""
    prefixes = [name.partition("_")[0] for name in names if is_numbered(name)]
    if any(prefix.startswith("0") for prefix in prefixes):
        return True

    numbers = sorted(map(int, prefixes))
    return len(numbers) >= _SHORTEST_SEQUENCE and numbers == list(range(1, len(numbers) + 1))


def is_held_out(name: str, siblings: Collection[str] = ()) -> bool:
    """Return whether `name` stands for validation or testing, as `val` does, or `cats_val` beside `cats_train`."""
    meaning = parse_split_name(name)
    if meaning.split in (None, TRAIN):
        return False
    if _MEDIA_WORDS.issuperset(meaning.other_words):
        return True

    for sibling in map(parse_split_name, siblings):
        if sibling.split == TRAIN and sibling.other_words == meaning.other_words:
            return True
    return False
