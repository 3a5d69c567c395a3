"""Detects data that a folder contains twice: byte-identical files, and two versions of one data set."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import SHARD_NAME, strip_shard_hash
from xbackend.data.split_names import TRAIN, parse_split_name
from xbackend.errors import InputError
from xbackend.files.digests import file_digests


def find_originals_of_copies(files: Sequence[CorpusFile]) -> dict[CorpusFile, CorpusFile]:
    """Map each byte-identical copy to its original, which has the shortest name: `a (1).jsonl` to `a.jsonl`."""
    # Only files of equal size can be equal, so most are never read.
    sizes = [file.size for file in files]
    count_by_size = Counter(sizes)
    candidates = []
    for file, size in zip(files, sizes, strict=True):
        if size > 0 and count_by_size[size] > 1:
            candidates.append(file)
    candidates.sort(key=lambda file: len(file.name.name))

    original_by_digest: dict[str, CorpusFile] = {}
    original_by_copy = {}
    digests = file_digests([file.path for file in candidates])
    for file, digest in zip(candidates, digests, strict=True):
        original = original_by_digest.setdefault(digest, file)
        if original is not file:
            original_by_copy[file] = original
    return original_by_copy


def require_one_version(entry: str, training: Sequence[CorpusFile]) -> None:
    """Raise InputError if the training files are two versions of one data set, which would give most text twice.

    `entry` is the folder's path as written in the job, for the error message.
    """
    _require_one_series_of_shards(entry, training)
    _require_one_variant(entry, training)


def _require_one_series_of_shards(entry: str, files: Sequence[CorpusFile]) -> None:
    """Raise InputError for shards from two uploads, such as `train-00000-of-00002` and `train-00000-of-00003`."""
    first_by_shard: dict[PurePath, CorpusFile] = {}
    for file in files:
        shard = SHARD_NAME.fullmatch(strip_shard_hash(file.stem))
        if shard is None:
            continue
        series_and_number = file.name.parent / f"{shard['series']}{int(shard['number'])}"
        first = first_by_shard.setdefault(series_and_number, file)
        if first.stem != file.stem:
            raise _two_versions_error(entry, first.name, file.name)


def _require_one_variant(entry: str, files: Sequence[CorpusFile]) -> None:
    """Raise InputError for sibling folders such as `en` and `en.noclean` that each have a training split.

    One folder counts as a variant of another if its name has all the words of the other's, and more.
    """
    folders = dict.fromkeys(file.name.parent for file in files if not file.is_training_by_default)
    words_by_folder = {}
    folders_by_parent: dict[PurePath, list[PurePath]] = defaultdict(list)
    for folder in folders:
        name = parse_split_name(folder.name)
        if name.other_words and name.split != TRAIN:
            words_by_folder[folder] = set(name.other_words)
            folders_by_parent[folder.parent].append(folder)

    for siblings in folders_by_parent.values():
        for folder, variant in itertools.permutations(siblings, 2):
            if words_by_folder[folder] < words_by_folder[variant]:
                raise _two_versions_error(entry, folder, variant)


def _two_versions_error(entry: str, first: PurePath, second: PurePath) -> InputError:
    return InputError(
        f"{entry} seems to hold two versions of one data set: {first} and {second}. "
        'Name the folder or the files that you want. A glob such as "**/train*" reads all that it matches.'
    )
