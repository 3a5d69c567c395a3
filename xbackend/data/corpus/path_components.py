"""Parses the folders and file names of a corpus, and decides from context whether a word like `test` names a split.

The "subject" of a name is what remains without split words and fillers: `wiki` for `wiki_test_set`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import format_extension, strip_shard_hash
from xbackend.data.split_names import TRAIN, ParsedName, parse_split_name

#: Typical names for the full data from which the splits were made.
_WORDS_FOR_UNSPLIT_DATA = {
    *("all", "full", "whole", "complete", "combined", "merged", "total", "corpus", "input", "raw"),
    *("source", "original", "全部", "全量", "原始"),
}
#: Captures `wiki` in `wikitrain`.
_SUBJECT_JOINED_TO_TRAIN = re.compile(r"([a-z]{3,})train(?![a-z])")


@dataclass(frozen=True)
class PathComponent:
    """One component of a file's path: a folder above the file, or the file itself."""

    #: The relative path of the folder that contains this component.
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


class Siblings:
    """The names in one folder, used as context to decide whether a word such as `test` means a split.

    It does in `wiki_test` next to `wiki_train`. It does not in `unit_test_code` next to `books`.
    """

    def __init__(self, components: set[PathComponent]) -> None:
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
    def _is_clearly_training(component: PathComponent) -> bool:
        """Whether the name is like `training` or `gsm_train`. The word in `training_manuals` may be its subject."""
        if component.name.split != TRAIN:
            return False
        return component.has_no_subject or "train" in component.name.split_words

    def is_split_name(self, component: PathComponent) -> bool:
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

    def may_be_unsplit_data(self, component: PathComponent) -> bool:
        """Whether the splits may have been cut from this component, as from `all`, or `wiki` beside `wiki_train`."""
        if component.is_named_like_unsplit_data:
            return True
        return not component.has_no_subject and TRAIN in self._splits_by_subject[component.name.other_words]


@dataclass(frozen=True)
class ParsedFile:
    """A file with the parsed components of its relative path."""

    file: CorpusFile
    #: The components of the file's name, from its outermost folder to the file itself.
    components: list[PathComponent]


def parse_paths(files: Sequence[CorpusFile]) -> list[ParsedFile]:
    """Split each file's relative path into components, and each component into words."""
    subjects = set()
    for file in files:
        subjects.update(_SUBJECT_JOINED_TO_TRAIN.findall(str(file.name)))

    name_by_part: dict[str, ParsedName] = {}
    parsed_files = []
    for file in files:
        folders = file.name.parent.parts
        parts = list(folders)
        # A Markdown file's own name is ignored, since `training.md` and `testing.md` are usually pages of a manual.
        if format_extension(file.name) != ".md":
            parts.append(strip_shard_hash(file.stem))

        components = []
        for depth, part in enumerate(parts):
            if part not in name_by_part:
                name_by_part[part] = _parse_joined_name(part, subjects)
            parent = PurePath(*parts[:depth])
            components.append(PathComponent(parent, name_by_part[part], is_folder=depth < len(folders)))
        parsed_files.append(ParsedFile(file, components))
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


def group_siblings(parsed_files: Sequence[ParsedFile]) -> dict[PurePath, Siblings]:
    """Return the `Siblings` of every folder, keyed by the folder's relative path."""
    components_by_folder: dict[PurePath, set[PathComponent]] = defaultdict(set)
    for parsed in parsed_files:
        for component in parsed.components:
            components_by_folder[component.parent].add(component)
    return {folder: Siblings(components) for folder, components in components_by_folder.items()}
