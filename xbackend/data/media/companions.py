"""Finds companion files by their paths: masks, depth maps and control images that belong to a training sample.

Companions are not trained on. This check runs before any file is decoded, so it uses only names and captions.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from xbackend.data.media.paths import without_extension

COMPANIONS_LEFT_OUT = (
    "leaving out {} that are masks or control images. To train on a folder of them, name it in data.path"
)

#: Matches the whole name of a folder that is dedicated to companions, such as `masks` or `control_images`.
_COMPANION_FOLDER = re.compile(
    r"(?:masks?|controls?|control_?net|ctrl|conditioning|conditions?|cond)"
    r"(?:[-_ ]?(?:images?|imgs?|videos?|data|\d+))?"  # An optional suffix such as `_images` or `2`.
)
#: Words that suggest a companion. They are weaker evidence, since a folder `poses` may contain ordinary photos.
_COMPANION_WORD = (
    r"mask(?:s|label)?|control(?:s|net)?|cond(?:label|itions?|itioning)?|depths?|canny|(?:open|dw)?poses?|normals?"
    r"|alphas?|mattes?|trimaps?|seg(?:mentations?)?|line_?art|scribbles?|edges?|thumb(?:nail)?s?"
    r"|ctrl|labels?|annotations?"
)
_HAS_COMPANION_WORD = re.compile(rf"(?<![a-z])(?:{_COMPANION_WORD})(?![a-z])")
#: Matches the `_mask` of `cat_mask` and the `depth-` of `depth-cat`.
_COMPANION_AFFIX = re.compile(rf"[-_. ](?:{_COMPANION_WORD})(?:[-_]?\d)?$|^(?:{_COMPANION_WORD})[-_. ]")
#: The mask of `cat.jpg` may be named `cat.jpg.png`.
_INNER_EXTENSION = re.compile(r"\.(?:jpe?g|png|webp|mp4)$")
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")


def find_companions(root: Path, files: Sequence[str], captions: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Return the companions among `files`. The first rule that applies to a file decides:

    1. In a dedicated folder such as `masks/`, a file is a companion if it has no caption, or has the same name and
       caption as a sample. This rule applies only if there are samples outside such folders.
    2. Any other file with a caption is a sample.
    3. In a folder with a suggestive name, `depth/cat.png` is a companion if there is a sample named `cat`.
    4. `cat_mask.png` is a companion if a file named `cat` is in the same folder.

    Args:
        root: The folder that the job names. Only the names of folders below it are considered.
        files: The paths of the images and videos below `root`.
        captions: The captions by path, for those files that have any.
    """
    dedicated_folders = set()
    suggestive_folders = set()
    for folder in set(map(os.path.dirname, files)):
        names = _list_folder_names(root, folder)
        if any(map(_COMPANION_FOLDER.fullmatch, names)):
            dedicated_folders.add(folder)
        if any(map(_HAS_COMPANION_WORD.search, names)):
            suggestive_folders.add(folder)

    suspect_folders = dedicated_folders | suggestive_folders
    samples = [file for file in files if os.path.dirname(file) not in suspect_folders]
    sample_stems = set(map(_normalize_stem, samples))
    captioned_samples = {(_normalize_stem(file), captions[file]) for file in samples if file in captions}
    stems_in_folders = {(os.path.dirname(file), _normalize_stem(file)) for file in files}

    def is_companion(file: str) -> bool:
        folder = os.path.dirname(file)
        stem = _normalize_stem(file)
        # For `cat_mask.png`, this is `cat`.
        bare_stem = _INNER_EXTENSION.sub("", _COMPANION_AFFIX.sub("", stem))

        if folder in dedicated_folders and samples:
            # A file with a distinct caption is a real sample, such as a photo of a carnival mask.
            if file not in captions:
                return True
            return (stem, captions[file]) in captioned_samples or (bare_stem, captions[file]) in captioned_samples

        if file in captions:
            return False
        if folder in suggestive_folders and (stem in sample_stems or bare_stem in sample_stems):
            return True
        return bare_stem != stem and (folder, bare_stem) in stems_in_folders

    return list(filter(is_companion, files))


def _list_folder_names(root: Path, folder: str) -> tuple[str, ...]:
    """Return the components of `folder` below `root`, in snake case: `DepthMaps` becomes `depth_maps`."""
    relative_path = os.path.relpath(folder, root)
    return Path(_CAMEL_CASE_BOUNDARY.sub("_", relative_path).lower()).parts


def _normalize_stem(file: str) -> str:
    """Return the file's name in lower case without extensions: `cat` for both `a/Cat.png` and `cat.jpg.png`."""
    name = os.path.basename(file).lower()
    return _INNER_EXTENSION.sub("", without_extension(name))
