"""Guess a diffusion model's preset from its name, for use when the model's files are not on this machine.

A "preset" is a config that a model family ships under a name. `spec.name_patterns` maps regular expressions to presets,
and to None for known models that have no preset. When in doubt, the guess errs towards the larger model.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.spec.diffusion import DiffusionSpec

#: Only the end of a longer name is searched, which bounds the time that a family's patterns can take.
_MAX_NAME_LENGTH = 500


def guess_preset_from_names(spec: DiffusionSpec, names: Sequence[str]) -> str | None:
    """Return the preset for the first of `names` that matches one of the family's patterns, ignoring case.

    `names` are paths, hub names or values of command-line flags. Returns None if the match is a model without a preset.
    If no name matches, returns the family's largest preset.
    """
    presets_by_pattern = spec.name_patterns or _patterns_from_preset_names(spec)
    for name in names:
        # A file's own name counts before those of the folders above it.
        for text in (PurePath(name).name, name):
            searched = text[-_MAX_NAME_LENGTH:].lower()
            for pattern, preset in presets_by_pattern.items():
                if re.search(pattern, searched):
                    return preset
    return max(spec.presets, key=lambda preset: _relative_size(spec, preset), default=None)


def _patterns_from_preset_names(spec: DiffusionSpec) -> dict[str, str]:
    """Return a pattern for each preset's name, the longest first, since one name may begin with another."""
    longest_first = sorted(spec.presets, key=len, reverse=True)
    return {re.escape(preset): preset for preset in longest_first}


def _relative_size(spec: DiffusionSpec, preset: str) -> int:
    """Return `layers * width**2`, which is roughly proportional to the preset's parameter count."""
    config = spec.merge(spec.presets[preset], {})
    sizes = spec.sizes(config)
    return sizes.layers * sizes.width**2
