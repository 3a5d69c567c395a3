"""The files and splits that a data set declares: in its card's `configs`, or in what `save_to_disk` wrote."""

import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from xbackend.data.corpus.compression import reading
from xbackend.data.corpus.walk import Found
from xbackend.data.split_names import TRAIN, split_named
from xbackend.errors import InputError
from xbackend.files.text import decode

#: The settings of a subset that leave its rows as we read them.
_KNOWN_SETTINGS = ("data_files", "data_dir", "default", "description", "version", "features", "sep", "delimiter")
_CARD_WITH_SUBSETS = re.compile(rb"\W*---.*?^configs:.*?^---", re.DOTALL | re.MULTILINE)


def apply_declarations(files: list[Found]) -> list[str]:
    """Decides about the files of every data set among `files` that declares its own. Returns warnings."""
    warnings = []
    declarations = [file.path for file in files if file.path.name in ("README.md", "dataset_dict.json", "state.json")]
    for path in sorted(declarations, key=lambda path: len(path.parts)):
        if path.name == "README.md":
            warnings += _apply_card(path, files)
        elif path.name == "dataset_dict.json":
            _apply_dataset_dict(path, files)
        else:
            _apply_saved_dataset(path, files)
    return warnings


def _under(folder: Path, files: Sequence[Found]) -> list[Found]:
    return [file for file in files if file.left_out is None and file.path.is_relative_to(folder)]


def _assign(paths_by_split: dict[str, set[Path]], files: Sequence[Found]) -> None:
    """A split with a name of its own is for training only where the data set has no training split."""
    has_training = any(split_named(name) == TRAIN for name in paths_by_split)
    for file in files:
        names = [name for name, paths in paths_by_split.items() if file.path in paths]
        splits = [split for split in map(split_named, names) if split]
        held_out = [split for split in splits if split != TRAIN]
        if held_out:
            file.split = held_out[0]
        elif splits or (names and not has_training):
            file.split = TRAIN
        elif names:
            file.left_out = f"the split {names[0]}"
        else:
            file.left_out = "in none of the data set's splits"


def _read_object(path: Path) -> dict[str, object]:
    with reading(path):
        text = decode(path.read_bytes(), path)
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not JSON ({error}). Copy the data set again.") from None
    return value if isinstance(value, dict) else {}


def _apply_dataset_dict(path: Path, files: Sequence[Found]) -> None:
    names = _read_object(path).get("splits")
    if not isinstance(names, list):
        return
    paths_by_split = {str(name): {file.path for file in _under(path.parent / str(name), files)} for name in names}
    for name in paths_by_split:
        if not (path.parent / name).is_dir():
            raise InputError(f"{path} lists the split {name}, which is missing. Copy the data set again.")
    _assign(paths_by_split, _under(path.parent, files))


def _apply_saved_dataset(path: Path, files: Sequence[Found]) -> None:
    listed = _read_object(path).get("_data_files")
    if not isinstance(listed, list):
        return
    shards = {path.parent / str(entry.get("filename")) for entry in listed if isinstance(entry, dict)}
    for shard in sorted(shards):
        if not os.path.lexists(shard):
            raise InputError(f"{path} lists {shard.name}, which is missing. Copy the data set again.")
    for file in _under(path.parent, files):
        if file.path.parent == path.parent and file.path not in shards:
            file.left_out = "no part of the saved data set"


def _apply_card(card: Path, files: Sequence[Found]) -> list[str]:
    with reading(card):
        content = card.read_bytes()
    if not _CARD_WITH_SUBSETS.match(content):  # Importing `datasets` takes seconds.
        return []
    subsets, chosen = _read_subsets(card, decode(content, card))
    if not subsets:
        return []
    own = _under(card.parent, files)
    present = {file.path for file in own}
    paths = {
        name: {path for one in subset.values() for path in _matching(one, card)} for name, subset in subsets.items()
    }
    if chosen is None:
        downloaded = [name for name in subsets if paths[name] & present]
        if len(downloaded) != 1:
            raise InputError(_choose_a_subset(card, subsets))
        chosen = downloaded[0]
    for file in own:
        if file.path not in paths[chosen]:
            other = next((name for name in subsets if file.path in paths[name]), None)
            file.left_out = f"of the subset {other}, not {chosen}" if other else "not among the card's data files"
    if list(subsets[chosen]) == [""]:
        return []
    warnings = []
    for name, patterns in subsets[chosen].items():
        for pattern in patterns:
            if not _matching([pattern], card):
                missing = f"{card} lists {pattern} for the split {name}, and no file matches"
                if split_named(name) == TRAIN:
                    raise InputError(f"{missing}. Finish the download, or name the files to train on with a glob.")
                warnings.append(missing)
    _assign({name: _matching(patterns, card) for name, patterns in subsets[chosen].items()}, _under(card.parent, own))
    return warnings


#: A subset's patterns, by split. The split "" has the files of a subset that leaves its splits to their names.
_Patterns = dict[str, list[str]]


def _read_subsets(card: Path, text: str) -> tuple[dict[str, _Patterns], str | None]:
    """The card's subsets by name, and which is the default."""
    with reading(card):
        from datasets.data_files import sanitize_patterns
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard
        from yaml import YAMLError

    subsets = {}
    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
        for name, settings in configs.items():
            unknown = sorted(set(settings) - set(_KNOWN_SETTINGS))
            if unknown:
                raise InputError(
                    f"{card}: the subset {name} is to be read with {unknown[0]}, a setting that is not supported. "
                    "Name its files with a glob to read them without it."
                )
            by_split = sanitize_patterns(settings["data_files"]) if settings.get("data_files") else {"": ["**"]}
            folder = settings.get("data_dir") or ""
            subsets[name] = {split: [os.path.join(folder, one) for one in own] for split, own in by_split.items()}
        return subsets, configs.get_default_config_name()
    except (ValueError, TypeError, KeyError, AttributeError, YAMLError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{card}: its configs cannot be read ({cause}). Mend them, or name files by a glob.") from None


def _matching(patterns: Sequence[str], card: Path) -> set[Path]:
    """Only on this machine, whereas `datasets` would fetch a pattern that is a URL."""
    folder = card.parent
    return {folder / name for one in patterns for name in glob.glob(one, root_dir=folder, recursive=True)}


def _choose_a_subset(card: Path, subsets: dict[str, _Patterns]) -> str:
    examples = []
    for name, by_split in list(subsets.items())[:12]:
        training = [patterns for split, patterns in by_split.items() if split_named(split) == TRAIN]
        examples.append(f"{name} ({', '.join((training or list(by_split.values()))[0][:2])})")
    return (
        f"{card.parent} has {len(subsets)} subsets and no default one. "
        f"Name the folder or the files of those that you want: {'; '.join(examples)}."
    )
