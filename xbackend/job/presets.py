"""The preset that stands in for a diffusion model whose files are absent. It is never smaller than the name says."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.spec.diffusion import DiffusionSpec


def preset_for(spec: DiffusionSpec, names: Sequence[str]) -> str | None:
    """The preset that the first telling one of `names` points to. They are paths, hub names or words from flags.

    None if that name is of a model that no preset describes. If no name tells, the family's largest preset.
    """
    own_names = {re.escape(preset): preset for preset in sorted(spec.presets, key=len, reverse=True)}
    patterns = spec.name_patterns or own_names
    for name in names:
        # A file's own name counts before those of the folders above it.
        for words in (PurePath(name).name, name):
            for pattern, preset in patterns.items():
                if re.search(pattern, words[-500:].lower()):
                    return preset
    return max(spec.presets, key=lambda preset: _size(spec, preset), default=None)


def _size(spec: DiffusionSpec, preset: str) -> int:
    sizes = spec.sizes(spec.merge(spec.presets[preset], {}))
    return sizes.layers * sizes.width**2
