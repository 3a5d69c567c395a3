"""Assigns the files of a corpus to splits by the names of the files and their folders.

`Lister` calls `assign_splits_by_name` for the files that no data set card or split list has assigned. Terms:

- A component is one part of a file's relative path: a folder, or the file's name without its extensions.
- A component's name is parsed into a `ParsedName`. For `wiki_test_set`, `split` is the test split, `split_words` is
  `("test",)` and `other_words` is `("wiki",)`. Filler words such as `set` and `data` are dropped.
- The subject of a name is its `other_words`.
- A file is labelled if its path assigns it to a split, and held out if that split is validation or test.
- A file with `ambiguity` set stops the job later, unless the job says explicitly what the file is for.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from xbackend.data.corpus.corpus_file import CorpusFile, format_file_names, total_size, train_by_default
from xbackend.data.corpus.file_names import SHARD_NAME, Format, format_extension, strip_shard_hash
from xbackend.data.split_names import TRAIN, ParsedName, parse_split_name

#: Typical names for the full data from which the splits were made.
_WORDS_FOR_UNSPLIT_DATA = {
    *("all", "full", "whole", "complete", "combined", "merged", "total", "corpus", "input", "raw"),
    *("source", "original", "全部", "全量", "原始"),
}
#: Unlike `test` or `training`, these words are unlikely to be part of a document's title.
_UNMISTAKABLE_SPLIT_WORDS = {"val", "valid", "validation", "heldout", "holdout", "eval", "tst"}
#: Captures `wiki` in `wikitrain`.
_SUBJECT_JOINED_TO_TRAIN = re.compile(r"([a-z]{3,})train(?![a-z])")
#: A word that has the name of a split inside it, as `blindtest` does, and is no ordinary English word.
_SPLIT_INSIDE_WORD = re.compile(r"(?!(?:la|con|pro|grea|fas|shor)test$).+(?:test|valid|dev)|test.{1,2}")
#: Held-out files that are larger than the unlabelled files by more than this factor may be the corpus itself.
_MAX_HELD_OUT_RATIO = 2.5

#: The values of `CorpusFile.ambiguity`. In the error message, each follows the file's name.
_MAY_BE_A_SUBJECT = "may be held-out data, or only be named like it"
_MAY_BE_UNSPLIT_DATA = "is in none of the splits beside it, and may be more data, or what they were cut from"
_OUTWEIGHS_TRAINING = "is named like held-out data, but such files are most of the corpus"


@dataclass(frozen=True)
class _Component:
    """One component of a file's path: a folder above the file, or the file itself."""

    parent: PurePath
    name: ParsedName
    is_folder: bool

    @property
    def has_no_subject(self) -> bool:
        """Whether the name has only words for splits and fillers, as `test_set` does and `wiki_test` does not."""
        return not self.name.other_words

    @property
    def mentions_held_out_split(self) -> bool:
        return self.name.split not in (None, TRAIN)

    @property
    def is_named_like_unsplit_data(self) -> bool:
        """Whether the name is like `all`, `data` or `trainval`, and not like `books` or `2019`."""
        return self.name.has_words and _WORDS_FOR_UNSPLIT_DATA.issuperset(self.name.other_words)


class _Siblings:
    """The names in one folder, used as context to decide whether a word such as `test` means a split.

    It does in `wiki_test` next to `wiki_train`. It does not in `unit_test_code` next to `books`.
    """

    def __init__(self, components: set[_Component]) -> None:
        self._splits_by_subject: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
        for component in components:
            self._splits_by_subject[component.name.other_words].add(component.name.split)

        labelled = {component for component in components if component.name.split}
        self._has_split_without_subject = any(component.has_no_subject for component in labelled)

        has_training = any(self._is_clearly_training(component) for component in labelled)
        has_held_out = any(component.mentions_held_out_split for component in labelled)
        has_no_other_data = all(component.is_named_like_unsplit_data for component in components - labelled)
        self._has_only_splits = has_training and has_held_out and has_no_other_data

    @staticmethod
    def _is_clearly_training(component: _Component) -> bool:
        """Whether the name is like `training` or `gsm_train`. The word in `training_manuals` may be its subject."""
        if component.name.split != TRAIN:
            return False
        return component.has_no_subject or "train" in component.name.split_words

    def names_a_split(self, component: _Component) -> bool:
        """Whether the split word in the component's name really means a split.

        It does in any of these cases:

        - The name has no subject: `test`, `dev_set`.
        - The folder has training and held-out names, and no unrelated data: `gsm_train` and `math_test`.
        - It is a training name, and a sibling is a split without a subject: `wiki_train` next to `test`.
        - A sibling has the same subject with another split or none: `wiki_test` next to `wiki_train` or `wiki`.
        """
        if component.name.split is None:
            return False
        if component.has_no_subject or self._has_only_splits:
            return True
        if component.name.split == TRAIN and self._has_split_without_subject:
            return True
        splits_of_same_subject = self._splits_by_subject[component.name.other_words]
        return len(splits_of_same_subject) > 1

    def may_be_unsplit_data(self, component: _Component) -> bool:
        """Whether the splits may have been cut from this component, as from `all`, or `wiki` beside `wiki_train`."""
        if component.is_named_like_unsplit_data:
            return True
        return not component.has_no_subject and TRAIN in self._splits_by_subject[component.name.other_words]


@dataclass(frozen=True)
class _ParsedFile:
    file: CorpusFile
    #: The components of the file's name, from its outermost folder to the file itself.
    components: list[_Component]


def assign_splits_by_name(files: Sequence[CorpusFile]) -> list[str]:
    """Set `split` or `left_out_reason` on each file, and return warnings.

    The first rule that applies to a file wins:

    1. A component that clearly names a split assigns it: `test/a.txt`, `wiki_train.jsonl`.
    2. A text file whose held-out word may be part of a title, such as `the-turing-test.txt`, goes on to rule 4. A
       warning is returned if it is then trained on.
    3. Any other file with a held-out word gets that split, and is marked as ambiguous.
    4. An unlabelled file is trained on, unless its folder already has a complete set of splits. There it is left out,
       since it may contain the held-out data too.
    """
    parsed_files = _parse_names(files)
    siblings_by_folder = _group_siblings(parsed_files)

    labelled_by_data_set: dict[PurePath, list[CorpusFile]] = defaultdict(list)
    misleading_names = []
    for parsed in parsed_files:
        file = parsed.file
        deciding = _find_deciding_component(parsed, siblings_by_folder)
        mentions = [component for component in parsed.components if component.mentions_held_out_split]
        if deciding:
            file.split = deciding.name.split
            labelled_by_data_set[_data_set_folder(deciding)].append(file)
        elif mentions and _may_be_title(file, mentions):
            misleading_names.append(file)
        elif mentions:
            file.split = mentions[-1].name.split
            file.ambiguity = _MAY_BE_A_SUBJECT
    misleading_names += _find_embedded_split_words(files)

    complete_folders = _find_complete_data_sets(files, labelled_by_data_set)
    _train_on_or_leave_out_unlabelled(parsed_files, complete_folders, siblings_by_folder)
    _flag_held_out_majority(files)

    trained_on = [file for file in misleading_names if file.split == TRAIN]
    if not trained_on:
        return []
    names = format_file_names(trained_on)
    return [f"{names}: trained on, in spite of a word in the name. If it is held out, set eval.path"]


def _parse_names(files: Sequence[CorpusFile]) -> list[_ParsedFile]:
    """Take each file's name apart into components, and each component into words."""
    subjects = set()
    for file in files:
        subjects.update(_SUBJECT_JOINED_TO_TRAIN.findall(str(file.name)))

    name_by_part: dict[str, ParsedName] = {}
    parsed_files = []
    for file in files:
        folders = file.name.parent.parts
        parts = list(folders)
        # `training.md` and `testing.md` are pages of a manual.
        if format_extension(file.name) != ".md":
            parts.append(strip_shard_hash(file.stem))

        components = []
        for depth, part in enumerate(parts):
            if part not in name_by_part:
                name_by_part[part] = _parse_joined_name(part, subjects)
            parent = PurePath(*parts[:depth])
            components.append(_Component(parent, name_by_part[part], is_folder=depth < len(folders)))
        parsed_files.append(_ParsedFile(file, components))
    return parsed_files


def _parse_joined_name(part: str, subjects: Iterable[str]) -> ParsedName:
    """Parse a name, reading `wikitest` as two words where `wikitrain` has shown `wiki` to be a subject."""
    name = parse_split_name(part)
    if name.split is not None:
        return name
    for subject in sorted(subjects):
        if part.startswith(subject):
            separated = parse_split_name(f"{subject} {part.removeprefix(subject)}")
            if separated.split:
                return separated
    return name


def _group_siblings(parsed_files: Sequence[_ParsedFile]) -> dict[PurePath, _Siblings]:
    """Return the `_Siblings` of every folder, keyed by the folder's relative path."""
    components_by_folder: dict[PurePath, set[_Component]] = defaultdict(set)
    for parsed in parsed_files:
        for component in parsed.components:
            components_by_folder[component.parent].add(component)
    return {folder: _Siblings(components) for folder, components in components_by_folder.items()}


def _find_deciding_component(
    parsed: _ParsedFile, siblings_by_folder: Mapping[PurePath, _Siblings]
) -> _Component | None:
    """Return the component that determines the file's split, or None if no component names a split.

    The outermost folder that is named just like a held-out split wins, so `test/train.txt` is test data. Otherwise the
    innermost component that names a split wins, so `train/val.txt` is validation data.
    """
    innermost = None
    for component in parsed.components:
        if not siblings_by_folder[component.parent].names_a_split(component):
            continue
        if component.is_folder and component.has_no_subject and component.mentions_held_out_split:
            return component
        innermost = component
    return innermost


def _data_set_folder(split: _Component) -> PurePath:
    """Return the folder of the data set that has this split. The hub keeps the splits one folder down, in `data`."""
    if split.parent.name == "data":
        return split.parent.parent
    return split.parent


def _may_be_title(file: CorpusFile, mentions: Sequence[_Component]) -> bool:
    """Whether the file is a text that may be named for its subject, as `the-turing-test.txt` is."""
    if file.format_by_name is not Format.TEXT:
        return False
    return all(_UNMISTAKABLE_SPLIT_WORDS.isdisjoint(component.name.split_words) for component in mentions)


def _find_embedded_split_words(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the files of no split that lie beside a training split and have a word such as `blindtest`."""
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
    """Return the folders that have a complete set of splits, in which an unlabelled file is not extra training data."""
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
    """Whether the `labelled` files of one folder make up a whole data set.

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


def _train_on_or_leave_out_unlabelled(
    parsed_files: Sequence[_ParsedFile],
    complete_folders: set[PurePath],
    siblings_by_folder: Mapping[PurePath, _Siblings],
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
    parsed: _ParsedFile, complete_folders: set[PurePath], siblings_by_folder: Mapping[PurePath, _Siblings]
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
