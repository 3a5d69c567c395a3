"""Parses the `configs` section of a Hugging Face data set card, which is the YAML header of its `README.md`.

Each config is a subset of the data set, with glob patterns for the files of each split. For example:

    configs:
    - config_name: en
      data_files:
      - {split: train, path: en/train-*}
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.errors import InputError
from xbackend.files.text import decode

#: Any other setting may change how `datasets` parses the rows, which our readers would not reproduce.
_SUPPORTED_SETTINGS = {"data_files", "data_dir", "default", "description", "version", "features", "sep", "delimiter"}
_FRONT_MATTER_WITH_CONFIGS = re.compile(rb"\W*---.*?^configs:.*?^---", re.DOTALL | re.MULTILINE)
#: The key in `patterns_by_split` for a subset without `data_files`, whose splits come from the file names.
_UNNAMED_SPLIT = ""

#: A subset's settings, as YAML gives them.
_Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Subset:
    """One of a card's `configs`."""

    name: str
    #: The card's folder, where the patterns start.
    folder: Path
    #: The globs of each split, by the name that the card gives the split.
    patterns_by_split: dict[str, list[str]]
    is_default: bool

    @property
    def declares_splits(self) -> bool:
        return list(self.patterns_by_split) != [_UNNAMED_SPLIT]

    def paths_by_split(self) -> dict[str, set[Path]]:
        """Return the existing paths that each split's patterns match."""
        return {split: self.paths_matching(patterns) for split, patterns in self.patterns_by_split.items()}

    def all_paths(self) -> set[Path]:
        return set().union(*self.paths_by_split().values())

    def paths_matching(self, patterns: Sequence[str]) -> set[Path]:
        """Return the local paths that match. The `datasets` library would fetch a pattern that is a URL."""
        paths: set[Path] = set()
        for pattern in patterns:
            names = glob.glob(pattern, root_dir=self.folder, recursive=True)
            paths.update(self.folder / name for name in names)
        return paths


def read_subsets(card: Path) -> list[Subset]:
    """Return the subsets that the card lists, if any. Raises InputError if they are malformed or unsupported."""
    with translate_read_errors(card):
        content = card.read_bytes()
    # Importing `datasets` takes seconds, so only a card that lists subsets pays for it.
    if not _FRONT_MATTER_WITH_CONFIGS.match(content):
        return []
    text = decode(content, card)

    with translate_read_errors(card):
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard
        from yaml import YAMLError

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
        default_name = configs.get_default_config_name()
        subsets = []
        for name, settings in configs.items():
            _require_supported_settings(card, name, settings)
            subsets.append(Subset(name, card.parent, _patterns_by_split(settings), is_default=name == default_name))
    except (ValueError, TypeError, KeyError, AttributeError, YAMLError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{card}: its configs cannot be read ({cause}). Fix them, or name files by a glob.") from None
    return subsets


def _require_supported_settings(card: Path, subset_name: str, settings: _Settings) -> None:
    """Raise InputError if the subset has a setting that is not in `_SUPPORTED_SETTINGS`."""
    unsupported = sorted(set(settings) - _SUPPORTED_SETTINGS)
    if unsupported:
        raise InputError(
            f"{card}: the subset {subset_name} is to be read with {unsupported[0]}, a setting that is not supported. "
            "Name its files with a glob to read them without it."
        )


def _patterns_by_split(settings: _Settings) -> dict[str, list[str]]:
    """Return a subset's globs by split, relative to the card's folder."""
    from datasets.data_files import sanitize_patterns

    stated_patterns = {_UNNAMED_SPLIT: ["**"]}
    if settings.get("data_files"):
        stated_patterns = sanitize_patterns(settings["data_files"])

    data_dir = settings.get("data_dir") or ""
    patterns_by_split = {}
    for split, patterns in stated_patterns.items():
        patterns_by_split[split] = [os.path.join(data_dir, pattern) for pattern in patterns]
    return patterns_by_split
