"""What the names in a folder of images say: how often to repeat, what is held out, and what is a mask."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.split_names import TRAIN, read_name

_NUMBERED = re.compile(r"([0-9]+)_(.+)")
#: A larger number is a year, a date or a size.
_MOST_REPEATS = 500
_USUAL_SIDES = (256, 360, 384, 480)
_CAMERA_FOLDERS = ("FUJI", "PANA")

#: A number before one of these is a measure.
_UNIT = re.compile(r"(?:fps|hz|mm|cm|px|p|k|mp|dpi|bits?|secs?|seconds|mins?|frames|deg(?:rees)?|stars?)(?:[-_. ]|$)")

#: With these, the name of a split says no more than it does alone, as in `test_images`.
_MEDIA_WORDS = frozenset(("images", "image", "imgs", "img", "videos", "video", "clips", "pics", "图片", "视频"))

COMPANIONS = "leaving out {} that are masks or control images. To train on a folder of them, name it in data.path"
#: Folders of these names hold what goes with the samples.
_COMPANION_FOLDER = re.compile(
    r"(?:masks?|controls?|control_?net|ctrl|conditioning|conditions?|cond)(?:[-_ ]?(?:images?|imgs?|videos?|data|\d+))?"
)
#: These words may also describe a sample, so more than the name must speak for it.
_COMPANION_WORD = (
    r"mask(?:s|label)?|control(?:s|net)?|cond(?:label|itions?|itioning)?|depths?|canny|(?:open|dw)?poses?|normals?"
    r"|alphas?|mattes?|trimaps?|seg(?:mentations?)?|line_?art|scribbles?|edges?|thumb(?:nail)?s?"
    r"|ctrl|labels?|annotations?"
)
_HAS_COMPANION_WORD = re.compile(rf"(?<![a-z])(?:{_COMPANION_WORD})(?![a-z])")
_COMPANION_AFFIX = re.compile(rf"[-_. ](?:{_COMPANION_WORD})(?:[-_]?\d)?$|^(?:{_COMPANION_WORD})[-_. ]")
_MEDIA_ENDING = re.compile(r"\.(?:jpe?g|png|webp|mp4)$")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Concept:
    """A folder named as kohya's trainers name them: `10_ohwx woman`."""

    repeats: int
    #: The caption of a file that has none.
    words: str


def is_numbered(name: str) -> bool:
    return _NUMBERED.fullmatch(name) is not None


def concept_of(folder: Path, siblings: Collection[str]) -> Concept | None:
    """None where the number is something else. `siblings` names the folders in its parent, itself included."""
    named = _NUMBERED.fullmatch(folder.name)
    if not named:
        return None
    repeats = int(named[1])
    words = named[2]
    is_date = re.match(r"\d+(?:[-_. ]|$)", words) is not None
    is_cameras = words in _CAMERA_FOLDERS or folder.parent.name == "DCIM"
    if repeats > _MOST_REPEATS or repeats in _USUAL_SIDES or is_date or is_cameras or _UNIT.match(words.lower()):
        return None
    if _are_in_sequence([folder.name, *siblings]):
        return None
    return Concept(repeats, words)


def _are_in_sequence(names: Collection[str]) -> bool:
    """Whether numbers put the folders in order, as in `01_intro`, or in `1_intro`, `2_talk` and `3_end`."""
    matches = filter(None, map(_NUMBERED.fullmatch, set(names)))
    prefixes = [match[1] for match in matches]
    if any(prefix.startswith("0") for prefix in prefixes):
        return True
    numbers = sorted(map(int, prefixes))
    return len(numbers) > 2 and numbers == list(range(1, len(numbers) + 1))


def is_held_out(name: str, siblings: Collection[str] = ()) -> bool:
    """Whether a folder or a split is for validation or testing: `val`, or `cats_val` beside `cats_train`."""
    read = read_name(name)
    if read.split in (None, TRAIN):
        return False
    if _MEDIA_WORDS.issuperset(read.other_words):
        return True
    return any(other.split == TRAIN and other.other_words == read.other_words for other in map(read_name, siblings))


def companions(root: Path, files: Sequence[str], captioned: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    """The masks, control images and their like among the `files` below `root`. `captioned` has their captions."""
    folders = {folder: _parts_below(root, folder) for folder in {os.path.dirname(file) for file in files}}
    certain = {folder for folder, parts in folders.items() if any(map(_COMPANION_FOLDER.fullmatch, parts))}
    likely = {folder for folder, parts in folders.items() if any(map(_HAS_COMPANION_WORD.search, parts))}
    suspect = certain | likely
    stems = {_stem(file) for file in files if os.path.dirname(file) not in suspect}
    captions = {(_stem(file), own) for file, own in captioned.items() if os.path.dirname(file) not in suspect}
    neighbours = {(os.path.dirname(file), _stem(file)) for file in files}
    for file in files:
        folder = os.path.dirname(file)
        stem = _stem(file)
        bare_stem = _MEDIA_ENDING.sub("", _COMPANION_AFFIX.sub("", stem))
        has_twin = stem in stems or bare_stem in stems
        if folder in certain and stems:
            # With a caption of its own, it is a picture of a mask. A copy of its sample's caption is not its own.
            is_companion = file not in captioned or any((one, captioned[file]) in captions for one in (stem, bare_stem))
        elif file in captioned:
            is_companion = False
        elif folder in likely and has_twin:
            is_companion = True
        else:
            is_companion = bare_stem != stem and (folder, bare_stem) in neighbours
        if is_companion:
            yield file


def _parts_below(root: Path, folder: str) -> tuple[str, ...]:
    return Path(_CAMEL_HUMP.sub("_", os.path.relpath(folder, root)).lower()).parts


def _stem(file: str) -> str:
    """Up to the first media ending, since a mask may be named `cat.jpg.png`."""
    stem = os.path.splitext(os.path.basename(file))[0].lower()
    return _MEDIA_ENDING.sub("", stem)
