"""The preset that stands in for a diffusion model whose files are absent. It is never smaller than the name says."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.spec.diffusion import DiffusionSpec

#: Only the end of a longer name is searched, which bounds the time that a family's patterns can take.
_LONGEST_NAME = 500


def preset_for(spec: DiffusionSpec, names: Sequence[str]) -> str | None:
    """Return the preset that the first recognized one of `names` points to. They are paths, hub names or flags' words.

    The result is None if that name is of a model that no preset describes. If no name is recognized, it is the
    family's largest preset.
    """
    presets_by_pattern = spec.name_patterns or _patterns_of_own_names(spec)
    for name in names:
        # A file's own name counts before those of the folders above it.
        for text in (PurePath(name).name, name):
            searched = text[-_LONGEST_NAME:].lower()
            for pattern, preset in presets_by_pattern.items():
                if re.search(pattern, searched):
                    return preset
    return max(spec.presets, key=lambda preset: _relative_size(spec, preset), default=None)


def _patterns_of_own_names(spec: DiffusionSpec) -> dict[str, str]:
    """Return a pattern for each preset's name, the longest first, since one name may begin with another."""
    longest_first = sorted(spec.presets, key=len, reverse=True)
    return {re.escape(preset): preset for preset in longest_first}


def _relative_size(spec: DiffusionSpec, preset: str) -> int:
    """Return a number that grows as the preset's count of parameters does."""
    config = spec.merge(spec.presets[preset], {})
    sizes = spec.sizes(config)
    return sizes.layers * sizes.width**2
