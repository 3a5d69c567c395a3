"""Parses folder names for a repeat count (`10_ohwx woman`) and for a validation or test split (`val`)."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.split_names import TRAIN, parse_split_name

_NUMBERED_NAME = re.compile(r"(?P<number>[0-9]+)_(?P<words>.+)")

#: The largest plausible repeat count. A larger number is taken for a year, a date or an image size.
_MAX_REPEATS = 500
_USUAL_SIDES_IN_PIXELS = (256, 360, 384, 480)
#: Cameras name their folders like `100_FUJI`.
_CAMERA_MAKERS = ("FUJI", "PANA")
#: Matches what follows the first number of a date, such as the `25_2023` of `12_25_2023`.
_REST_OF_DATE = re.compile(r"\d+(?:[-_. ]|$)")
#: A number before one of these is a measure, as in `24_fps`.
_UNIT = re.compile(r"(?:fps|hz|mm|cm|px|p|k|mp|dpi|bits?|secs?|seconds|mins?|frames|deg(?:rees)?|stars?)(?:[-_. ]|$)")
#: Fewer folders than this may be numbered 1, 2, ... by chance.
_SHORTEST_SEQUENCE = 3

#: Words that are ignored beside the name of a split, so that `test_images` is read like `test`.
_MEDIA_WORDS = frozenset(("images", "image", "imgs", "img", "videos", "video", "clips", "pics", "图片", "视频"))


@dataclass(frozen=True)
class RepeatFolder:
    """The settings in a folder name such as `10_ohwx woman`, by the convention of kohya's trainers."""

    repeats: int
    #: The caption of a file that has none.
    fallback_caption: str


def is_numbered(name: str) -> bool:
    return _NUMBERED_NAME.fullmatch(name) is not None


def parse_repeat_folder(folder: Path, siblings: Collection[str]) -> RepeatFolder | None:
    """Parse the name of `folder`: `10_ohwx woman` gives `RepeatFolder(repeats=10, fallback_caption="ohwx woman")`.

    Return None if the name has no leading number, or if the number is probably not a repeat count: a year or a size
    (`2024_trip`, `256_crops`), a date (`12_25_2023`), a measure (`24_fps`), a camera's folder (`100_FUJI`) or an
    ordinal (`01_intro`). `siblings` are the names of the folders beside `folder`, which reveal ordinals.
    """
    name = _NUMBERED_NAME.fullmatch(folder.name)
    if not name:
        return None
    number = int(name["number"])
    words = name["words"]

    if number > _MAX_REPEATS or number in _USUAL_SIDES_IN_PIXELS:
        return None
    if _REST_OF_DATE.match(words) or _UNIT.match(words.lower()):
        return None
    if words in _CAMERA_MAKERS or folder.parent.name == "DCIM":
        return None
    if _are_ordinals({folder.name, *siblings}):
        return None
    return RepeatFolder(repeats=number, fallback_caption=words)


def _are_ordinals(names: set[str]) -> bool:
    """Return whether the leading numbers only order the folders, as in `01_intro`, or in `1_a`, `2_b`, `3_c`."""
    prefixes = [name.partition("_")[0] for name in names if is_numbered(name)]
    if any(prefix.startswith("0") for prefix in prefixes):
        return True

    numbers = sorted(map(int, prefixes))
    return len(numbers) >= _SHORTEST_SEQUENCE and numbers == list(range(1, len(numbers) + 1))


def is_held_out(name: str, siblings: Collection[str] = ()) -> bool:
    """Return whether `name` stands for a validation or test split.

    `val` and `test_images` always do. A name with other words, such as `cats_val`, does only if `siblings` contains its
    training counterpart, `cats_train`. So a lone `crash_test` is not held out.
    """
    meaning = parse_split_name(name)
    if meaning.split in (None, TRAIN):
        return False
    if _MEDIA_WORDS.issuperset(meaning.other_words):
        return True

    for sibling in map(parse_split_name, siblings):
        if sibling.split == TRAIN and sibling.other_words == meaning.other_words:
            return True
    return False
