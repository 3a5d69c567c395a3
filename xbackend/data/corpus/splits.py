"""Assigns the files of a corpus to splits by the names of the files and their folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from xbackend.data.corpus.corpus_file import CorpusFile, format_file_names, total_size, train_by_default
from xbackend.data.corpus.file_names import SHARD_NAME, Format
from xbackend.data.corpus.path_components import ParsedFile, PathComponent, Siblings, group_siblings, parse_paths
from xbackend.data.split_names import TRAIN, parse_split_name

#: Unlike `test` or `training`, these words are unlikely to be part of a document's title.
_UNMISTAKABLE_SPLIT_WORDS = {"val", "valid", "validation", "heldout", "holdout", "eval", "tst"}
#: Matches a word that contains the name of a split, such as `blindtest`, but not `latest`, `contest` or `fastest`.
_SPLIT_INSIDE_WORD = re.compile(r"(?!(?:la|con|pro|grea|fas|shor)test$).+(?:test|valid|dev)|test.{1,2}")
#: Held-out files that are larger than the training files by more than this factor may be the corpus itself.
_MAX_HELD_OUT_RATIO = 2.5

#: The values of `CorpusFile.ambiguity`. In the error message, each follows the file's name.
_MAY_BE_HELD_OUT = "may be held-out data, or only be named like it"
_MAY_BE_UNSPLIT_DATA = "is in none of the splits beside it, and may be more data, or what they were cut from"
_OUTWEIGHS_TRAINING = "is named like held-out data, but such files are most of the corpus"


def assign_splits_by_name(files: Sequence[CorpusFile]) -> list[str]:
    """Set `split` or `left_out_reason` on each file, and return warnings.

    The first rule that applies to a file wins:

    1. A component that clearly names a split assigns it: `test/a.txt`, `wiki_train.jsonl`.
    2. A text file whose held-out word may be part of a title, such as `the-turing-test.txt`, goes on to rule 4. A
       warning is returned if it is then trained on.
    3. Any other file with a validation or test word gets that split. Its `ambiguity` is set, which stops the job
       later unless the job states what the file is for.
    4. A file without a split is trained on, unless its folder already has a complete set of splits. There it is left
       out, since it may contain the held-out data too.
    """
    parsed_files = parse_paths(files)
    siblings_by_folder = group_siblings(parsed_files)

    labelled_by_data_set: dict[PurePath, list[CorpusFile]] = defaultdict(list)
    misleading_names = []
    for parsed in parsed_files:
        file = parsed.file
        deciding = _find_deciding_component(parsed, siblings_by_folder)
        mentions = [component for component in parsed.components if component.mentions_held_out_split]
        if deciding:
            file.split = deciding.name.split
            labelled_by_data_set[_find_data_set_folder(deciding)].append(file)
        elif mentions and _may_be_title(file, mentions):
            misleading_names.append(file)
        elif mentions:
            file.split = mentions[-1].name.split
            file.ambiguity = _MAY_BE_HELD_OUT
    misleading_names += _find_embedded_split_words(files)

    complete_folders = _find_complete_data_sets(files, labelled_by_data_set)
    _assign_remaining_files(parsed_files, complete_folders, siblings_by_folder)
    _flag_held_out_majority(files)

    trained_on = [file for file in misleading_names if file.split == TRAIN]
    if not trained_on:
        return []
    names = format_file_names(trained_on)
    return [f"{names}: trained on, in spite of a word in the name. If it is held out, set eval.path"]


def _find_deciding_component(
    parsed: ParsedFile, siblings_by_folder: Mapping[PurePath, Siblings]
) -> PathComponent | None:
    """Return the component that determines the file's split, or None if no component names a split.

    The outermost folder that is named just like a held-out split wins, so `test/train.txt` is test data. Otherwise the
    innermost component that names a split wins, so `train/val.txt` is validation data.
    """
    innermost = None
    for component in parsed.components:
        if not siblings_by_folder[component.parent].is_split_name(component):
            continue
        if component.is_folder and component.has_no_subject and component.mentions_held_out_split:
            return component
        innermost = component
    return innermost


def _find_data_set_folder(component: PathComponent) -> PurePath:
    """Return the folder of the data set that contains `component`. The hub keeps splits in a subfolder, `data`."""
    if component.parent.name == "data":
        return component.parent.parent
    return component.parent


def _may_be_title(file: CorpusFile, mentions: Sequence[PathComponent]) -> bool:
    """Whether the file is a text that may be named for its subject, as `the-turing-test.txt` is."""
    if file.format_by_name is not Format.TEXT:
        return False
    return all(_UNMISTAKABLE_SPLIT_WORDS.isdisjoint(component.name.split_words) for component in mentions)


def _find_embedded_split_words(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the files without a split that are next to a training file, and have a name such as `blindtest`."""
    training_folders = {file.name.parent for file in files if file.split == TRAIN}
    matches = []
    for file in files:
        if file.split is None and file.name.parent in training_folders:
            words = parse_split_name(file.stem).other_words
            if any(_SPLIT_INSIDE_WORD.fullmatch(word) for word in words):
                matches.append(file)
    return matches


def _find_complete_data_sets(
    files: Sequence[CorpusFile], labelled_by_data_set: Mapping[PurePath, list[CorpusFile]]
) -> set[PurePath]:
    """Return the folders that have a complete set of splits, in which any other file is not extra training data."""
    unlabelled_count_under: Counter[PurePath] = Counter()
    for file in files:
        if file.split is None:
            unlabelled_count_under.update(file.name.parents)

    folders = set()
    for folder, labelled in labelled_by_data_set.items():
        if _is_complete_data_set(labelled, unlabelled_count_under[folder]):
            folders.add(folder)
    return folders


def _is_complete_data_set(labelled: Sequence[CorpusFile], unlabelled_count: int) -> bool:
    """Whether the `labelled` files of one folder, whose names state their splits, make up a whole data set.

    They do if they include Hugging Face training shards (`data/train-00000-of-00002`), or both training and held-out
    files. `unlabelled_count` is the number of files without a split at or below that folder.
    """
    training = [file for file in labelled if file.split == TRAIN]
    if any(file.name.parent.name == "data" and _is_training_shard(file) for file in training):
        return True

    # In a collection of texts, a few may happen to have the names of splits.
    are_texts = all(file.format_by_name is Format.TEXT for file in labelled)
    if are_texts and unlabelled_count > len(labelled):
        return False
    return 0 < len(training) < len(labelled)


def _is_training_shard(file: CorpusFile) -> bool:
    return file.split == TRAIN and SHARD_NAME.match(file.name.name) is not None


def _assign_remaining_files(
    parsed_files: Sequence[ParsedFile],
    complete_folders: set[PurePath],
    siblings_by_folder: Mapping[PurePath, Siblings],
) -> None:
    """Train on the files that have no split, unless they lie in a complete data set, where they are left out.

    Leaving a file out is ambiguous unless the file looks like another split, or like the data before it was split.
    """
    has_training_shards = any(_is_training_shard(parsed.file) for parsed in parsed_files)
    for parsed in parsed_files:
        file = parsed.file
        if file.split:
            continue
        if complete_folders.isdisjoint(file.name.parents):
            train_by_default([file])
            continue

        file.left_out_reason = "in none of the data set's splits"
        is_another_split = has_training_shards and SHARD_NAME.match(file.name.name)
        if not is_another_split and not _may_be_unsplit_data(parsed, complete_folders, siblings_by_folder):
            file.ambiguity = _MAY_BE_UNSPLIT_DATA


def _may_be_unsplit_data(
    parsed: ParsedFile, complete_folders: set[PurePath], siblings_by_folder: Mapping[PurePath, Siblings]
) -> bool:
    """Whether the file, or its folder that lies beside the splits, is named like what the splits were cut from."""
    for component in parsed.components:
        # A folder called `data` only contains things, and says nothing about them.
        is_container = component.is_folder and component.has_no_subject
        if is_container or component.parent not in complete_folders:
            continue
        if siblings_by_folder[component.parent].may_be_unsplit_data(component):
            return True
    return False


def _flag_held_out_majority(files: Sequence[CorpusFile]) -> None:
    """Mark the held-out files as ambiguous if they are most of a corpus in which nothing is named for training."""
    training = [file for file in files if file.split == TRAIN]
    if not training or not all(file.is_training_by_default for file in training):
        return

    held_out = [file for file in files if file.split not in (None, TRAIN)]
    if total_size(held_out) > _MAX_HELD_OUT_RATIO * total_size(training):
        for file in held_out:
            file.ambiguity = file.ambiguity or _OUTWEIGHS_TRAINING
