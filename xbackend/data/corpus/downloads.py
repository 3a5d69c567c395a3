"""Detects unfinished downloads, and resolves a Hugging Face cache folder to its current snapshot.

These checks keep a job from silently training on only a part of a data set.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import SHARD_NAME
from xbackend.errors import InputError

_UNFINISHED_EXTENSIONS = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".aria2", ".gstmp")


@dataclass(frozen=True)
class _ShardSeries:
    """The shards that belong together, such as `train-00000-of-00128` to `train-00127-of-00128`."""

    #: A glob for the shards, such as `data/train-*`.
    pattern: PurePath
    #: How many shards the series has, according to their names.
    count: int


def resolve_hub_snapshot(folder: Path) -> Path:
    """Return `snapshots/<revision>` if `folder` is a cached `datasets--owner--name` repository, or else `folder`.

    The revision is the one in `refs/main`, or the only snapshot. Otherwise InputError is raised.
    """
    is_cached_repository = folder.name.startswith("datasets--") and (folder / "snapshots").is_dir()
    if not is_cached_repository:
        return folder

    snapshots = sorted((folder / "snapshots").iterdir())
    main_ref = folder / "refs" / "main"
    if main_ref.is_file():
        revision = os.fsdecode(main_ref.read_bytes().strip())
        snapshots = [snapshot for snapshot in snapshots if snapshot.name == revision]
    if len(snapshots) != 1:
        raise InputError(f"{folder} has no single current revision. Name one of the folders in its snapshots/.")
    return snapshots[0]


def require_finished_hub_download(folder: Path) -> None:
    """Raise InputError if the hub's client has unfinished files for `folder`.

    The client keeps such files in other folders, under hashed names, so listing `folder` does not reveal them.
    """
    unfinished = list(folder.glob(".cache/huggingface/download/**/*.incomplete"))
    parent = folder.absolute().parent
    if parent.name == "snapshots":
        unfinished += parent.parent.glob("blobs/*.incomplete")
    if unfinished:
        raise InputError(
            f"the download of {folder} has not finished. Run it again, or, to train on what has arrived, "
            f"delete the .incomplete files, such as {unfinished[0]}."
        )


def require_finished_files(files: Sequence[CorpusFile]) -> None:
    """Raise InputError for a file with an extension that browsers and downloaders give to unfinished files."""
    for file in files:
        if file.path.suffix.lower() in _UNFINISHED_EXTENSIONS:
            raise InputError(
                f"{file.path} belongs to a download that has not finished. Finish it, or delete this file."
            )


def check_for_missing_shards(entry: str, files: Sequence[CorpusFile]) -> list[str]:
    """Return a warning for each series such as `train-00000-of-00128` that lacks some of its shards.

    People do download a few shards of a large data set on purpose, so this is not an error.
    """
    numbers_by_series: dict[_ShardSeries, set[int]] = defaultdict(set)
    for file in files:
        shard = SHARD_NAME.match(file.name.name)
        if shard:
            series = _ShardSeries(file.name.parent / f"{shard['series']}*", int(shard["count"]))
            numbers_by_series[series].add(int(shard["number"]))

    warnings = []
    for series, numbers in numbers_by_series.items():
        if len(numbers) < series.count:
            warnings.append(
                f"{entry} has only {len(numbers):,} of the {series.count:,} shards {series.pattern}: "
                "its download may be unfinished"
            )
    return warnings
