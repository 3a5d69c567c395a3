"""Tells companions by their names: masks, depth maps and control images, which go with a sample and are none."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from xbackend.data.media.paths import without_ending

COMPANIONS_LEFT_OUT = (
    "leaving out {} that are masks or control images. To train on a folder of them, name it in data.path"
)

#: A folder of such a name is sure to hold companions.
_COMPANION_FOLDER = re.compile(
    r"(?:masks?|controls?|control_?net|ctrl|conditioning|conditions?|cond)(?:[-_ ]?(?:images?|imgs?|videos?|data|\d+))?"
)
#: These words may also describe a sample, so a companion must have a sample of its own name too.
_COMPANION_WORD = (
    r"mask(?:s|label)?|control(?:s|net)?|cond(?:label|itions?|itioning)?|depths?|canny|(?:open|dw)?poses?|normals?"
    r"|alphas?|mattes?|trimaps?|seg(?:mentations?)?|line_?art|scribbles?|edges?|thumb(?:nail)?s?"
    r"|ctrl|labels?|annotations?"
)
_HAS_COMPANION_WORD = re.compile(rf"(?<![a-z])(?:{_COMPANION_WORD})(?![a-z])")
_COMPANION_AFFIX = re.compile(rf"[-_. ](?:{_COMPANION_WORD})(?:[-_]?\d)?$|^(?:{_COMPANION_WORD})[-_. ]")
#: The mask of `cat.jpg` may be named `cat.jpg.png`.
_INNER_ENDING = re.compile(r"\.(?:jpe?g|png|webp|mp4)$")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")


def find_companions(root: Path, files: Sequence[str], captions: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Return the companions among the `files` below `root`. `captions` has those of the files that have any."""
    sure_folders = set()
    likely_folders = set()
    for folder in set(map(os.path.dirname, files)):
        names = _folder_names_below(root, folder)
        if any(map(_COMPANION_FOLDER.fullmatch, names)):
            sure_folders.add(folder)
        if any(map(_HAS_COMPANION_WORD.search, names)):
            likely_folders.add(folder)

    suspect_folders = sure_folders | likely_folders
    samples = [file for file in files if os.path.dirname(file) not in suspect_folders]
    sample_stems = set(map(_stem, samples))
    captioned_samples = {(_stem(file), captions[file]) for file in samples if file in captions}
    stems_in_folders = {(os.path.dirname(file), _stem(file)) for file in files}

    def is_companion(file: str) -> bool:
        folder = os.path.dirname(file)
        stem = _stem(file)
        # For `cat_mask.png`, this is `cat`.
        bare_stem = _INNER_ENDING.sub("", _COMPANION_AFFIX.sub("", stem))

        if folder in sure_folders and samples:
            # With a caption of its own, the file is a picture of a mask. A copy of a sample's caption is not its own.
            if file not in captions:
                return True
            return (stem, captions[file]) in captioned_samples or (bare_stem, captions[file]) in captioned_samples

        if file in captions:
            return False
        if folder in likely_folders and (stem in sample_stems or bare_stem in sample_stems):
            return True
        return bare_stem != stem and (folder, bare_stem) in stems_in_folders

    return list(filter(is_companion, files))


def _folder_names_below(root: Path, folder: str) -> tuple[str, ...]:
    """Return the names on the way from `root` to `folder`, with `DepthMaps` as `depth_maps`."""
    relative_path = os.path.relpath(folder, root)
    return Path(_CAMEL_HUMP.sub("_", relative_path).lower()).parts


def _stem(file: str) -> str:
    name = os.path.basename(file).lower()
    return _INNER_ENDING.sub("", without_ending(name))
