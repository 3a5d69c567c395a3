"""Data that a folder has twice: copies of a file, and versions of a data set."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from xbackend.data.corpus.formats import bare_name
from xbackend.data.corpus.splits import SHARD, without_hash
from xbackend.data.corpus.walk import Found, total_size
from xbackend.data.split_names import TRAIN, read_name
from xbackend.errors import InputError
from xbackend.files.digests import file_digests


def leave_out_copies(files: Sequence[Found]) -> None:
    """Of files with the same bytes, the one with the shortest name stays: `a.jsonl`, and not `a (1).jsonl`."""
    sizes = [total_size([file]) for file in files]
    counts = Counter(sizes)
    suspects = [file for file, size in zip(files, sizes, strict=True) if size and counts[size] > 1]
    suspects.sort(key=lambda file: len(file.name.name))
    originals: dict[str, Found] = {}
    for file, digest in zip(suspects, file_digests([file.path for file in suspects]), strict=True):
        original = originals.setdefault(digest, file)
        if original is not file:
            file.left_out = f"a copy of {original.name}"


def require_one_version(entry: str, training: Sequence[Found]) -> None:
    """Training on both would give most documents twice."""
    pair = _two_series_of_shards(training) or _two_variants(training)
    if pair:
        raise InputError(
            f"{entry} seems to hold two versions of one data set: {pair[0]} and {pair[1]}. "
            'Name the folder or the files that you want. A glob such as "**/train*" reads all that it matches.'
        )


def _two_series_of_shards(files: Sequence[Found]) -> tuple[PurePath, PurePath] | None:
    """An upload that was cut in another way leaves the earlier shards lying."""
    firsts: dict[tuple[PurePath, str, int], Found] = {}
    for file in files:
        name = bare_name(file.name)
        shard = SHARD.fullmatch(without_hash(name))
        if shard:
            first = firsts.setdefault((file.name.parent, shard["series"], int(shard["number"])), file)
            if bare_name(first.name) != name:
                return first.name, file.name
    return None


def _two_variants(files: Sequence[Found]) -> tuple[PurePath, PurePath] | None:
    """Folders with a training split each, where one's name only adds words to the other's: `en` and `en.noclean`."""
    siblings: dict[PurePath, dict[PurePath, set[str]]] = defaultdict(dict)
    for folder in dict.fromkeys(file.name.parent for file in files if not file.is_unlabelled):
        name = read_name(folder.name)
        if name.other_words and name.split != TRAIN:
            siblings[folder.parent][folder] = set(name.other_words)
    for folders in siblings.values():
        for one, other in itertools.permutations(folders, 2):
            if folders[one] < folders[other]:
                return one, other
    return None
