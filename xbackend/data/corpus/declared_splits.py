"""Applies the files and splits that a data set declares about itself, which take priority over file names.

There are three kinds of declaration:

- `README.md`, a Hugging Face data set card. Its `configs` are subsets, each with glob patterns per split.
- `dataset_dict.json`, written by `DatasetDict.save_to_disk`, which names one folder per split.
- `state.json`, written by `Dataset.save_to_disk`, which lists the data set's Arrow shards.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile, included_files
from xbackend.data.corpus.dataset_card import Subset, read_subsets
from xbackend.data.split_names import TRAIN, split_mentioned_in
from xbackend.errors import InputError
from xbackend.files.text import decode

_MAX_LISTED_SUBSETS = 12
_MAX_LISTED_PATTERNS = 2


def apply_declarations(files: Sequence[CorpusFile]) -> list[str]:
    """Set `split` or `left_out_reason` on each file that a declaration among `files` covers, and return warnings.

    Declarations in outer folders are applied first. Files that no declaration covers are not changed.
    """
    warnings = []
    outermost_first = sorted((file.path for file in files), key=lambda path: len(path.parts))
    for path in outermost_first:
        if path.name == "README.md":
            warnings += _apply_dataset_card(path, files)
        elif path.name == "dataset_dict.json":
            _apply_saved_dataset_dict(path, files)
        elif path.name == "state.json":
            _apply_saved_dataset(path, files)
    return warnings


def _apply_saved_dataset_dict(path: Path, files: Sequence[CorpusFile]) -> None:
    """Apply a `dataset_dict.json`, which lists the splits that lie in the folders beside it."""
    split_names = _read_json_object(path).get("splits")
    if not isinstance(split_names, list):
        return

    paths_by_split = {}
    for name in map(str, split_names):
        folder = path.parent / name
        if not folder.is_dir():
            raise InputError(f"{path} lists the split {name}, which is missing. Copy the data set again.")
        paths_by_split[name] = {file.path for file in _select_included_under(folder, files)}
    _assign_declared_splits(paths_by_split, _select_included_under(path.parent, files))


def _apply_saved_dataset(path: Path, files: Sequence[CorpusFile]) -> None:
    """Apply a `state.json`, which lists the shards beside it that make up one saved data set."""
    entries = _read_json_object(path).get("_data_files")
    if not isinstance(entries, list):
        return

    folder = path.parent
    shards = {folder / str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
    for shard in sorted(shards):
        if not os.path.lexists(shard):
            raise InputError(f"{path} lists {shard.name}, which is missing. Copy the data set again.")

    for file in included_files(files):
        if file.path.parent == folder and file.path not in shards:
            file.left_out_reason = "no part of the saved data set"


def _apply_dataset_card(path: Path, files: Sequence[CorpusFile]) -> list[str]:
    """Keep the files of one subset of the card at `path`, and give them the card's splits. Returns warnings."""
    subsets = read_subsets(path)
    if not subsets:
        return []

    covered_files = _select_included_under(path.parent, files)
    paths_by_subset = {subset.name: subset.all_paths() for subset in subsets}
    present_paths = {file.path for file in covered_files}
    downloaded = [subset for subset in subsets if paths_by_subset[subset.name] & present_paths]
    chosen = _choose_subset(subsets, downloaded)

    for file in covered_files:
        subset_names = [name for name, paths in paths_by_subset.items() if file.path in paths]
        if not subset_names:
            file.left_out_reason = "not among the card's data files"
        elif chosen.name not in subset_names:
            file.left_out_reason = f"of the subset {subset_names[0]}, not {chosen.name}"
    if not chosen.declares_splits:
        return []

    warnings = _check_patterns_match(chosen, path)
    _assign_declared_splits(chosen.paths_by_split(), included_files(covered_files))
    return warnings


def _choose_subset(subsets: Sequence[Subset], downloaded: Sequence[Subset]) -> Subset:
    """Return the default subset, or else the only one that has been downloaded. Otherwise the user must choose."""
    for subset in subsets:
        if subset.is_default:
            return subset
    if len(downloaded) == 1:
        return downloaded[0]

    examples = [_describe_subset(subset) for subset in subsets[:_MAX_LISTED_SUBSETS]]
    raise InputError(
        f"{subsets[0].folder} has {len(subsets)} subsets and no default one. "
        f"Name the folder or the files of those that you want: {'; '.join(examples)}."
    )


def _describe_subset(subset: Subset) -> str:
    """Return the subset's name with a few patterns of its training split, or else of its first split."""
    splits = list(subset.patterns_by_split)
    training_splits = [split for split in splits if split_mentioned_in(split) == TRAIN]
    shown_split = (training_splits or splits)[0]
    patterns = subset.patterns_by_split[shown_split][:_MAX_LISTED_PATTERNS]
    return f"{subset.name} ({', '.join(patterns)})"


def _check_patterns_match(subset: Subset, card: Path) -> list[str]:
    """Return a warning for each pattern that matches no file. Raises InputError if the pattern is for training."""
    warnings = []
    for split, patterns in subset.patterns_by_split.items():
        for pattern in patterns:
            if subset.paths_matching([pattern]):
                continue
            problem = f"{card} lists {pattern} for the split {split}, and no file matches"
            if split_mentioned_in(split) == TRAIN:
                raise InputError(f"{problem}. Finish the download, or name the files to train on with a glob.")
            warnings.append(problem)
    return warnings


def _assign_declared_splits(paths_by_split: Mapping[str, set[Path]], files: Sequence[CorpusFile]) -> None:
    """Assign each file to the split that lists it, preferring a held-out split, and leave out unlisted files.

    A split with a non-standard name, such as `extra`, is trained on only if the data set has no training split.
    """
    has_training_split = any(split_mentioned_in(name) == TRAIN for name in paths_by_split)
    for file in files:
        declared_names = [name for name, paths in paths_by_split.items() if file.path in paths]
        splits = [split_mentioned_in(name) for name in declared_names]
        held_out_splits = [split for split in splits if split not in (None, TRAIN)]

        if not declared_names:
            file.left_out_reason = "in none of the data set's splits"
        elif held_out_splits:
            file.split = held_out_splits[0]
        elif TRAIN in splits or not has_training_split:
            file.split = TRAIN
        else:
            file.left_out_reason = f"the split {declared_names[0]}"


def _select_included_under(folder: Path, files: Sequence[CorpusFile]) -> list[CorpusFile]:
    return [file for file in files if file.is_included and file.path.is_relative_to(folder)]


def _read_json_object(path: Path) -> dict[str, object]:
    """Return the object in a JSON file, or an empty one if the file holds another kind of value."""
    with translate_read_errors(path):
        text = decode(path.read_bytes(), path)
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not JSON ({error}). Copy the data set again.") from None
    return value if isinstance(value, dict) else {}
