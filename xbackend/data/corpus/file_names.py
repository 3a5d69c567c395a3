"""Classifies files by name alone: their format, their compression, and whether they are data at all.

An "extension" is a file extension with its dot, in lower case. A "side file" accompanies a data set without being data,
such as a README, a licence or a checksum file.
"""

import re
from enum import StrEnum
from pathlib import PurePath

from xbackend.data.split_names import split_mentioned_in


class Format(StrEnum):
    """A format that is read. The value is the format's name in messages."""

    TEXT = "text"
    JSON = "JSON"
    CSV = "CSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"


FORMAT_BY_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".md"), Format.TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines", ".jl"), Format.JSON),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
    **dict.fromkeys((".parquet", ".parq", ".pq"), Format.PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), Format.ARROW),
}
CODEC_BY_EXTENSION = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
}
TOKEN_EXTENSIONS = (".bin", ".idx")
ARCHIVE_EXTENSIONS = (".7z", ".rar", ".tar", ".tgz", ".zip")
#: Files with these extensions hold data sets in formats that are not read.
UNSUPPORTED_EXTENSIONS = (
    *(".avro", ".orc", ".lance", ".vortex", ".mds", ".tfrecord", ".tfrecords", ".h5", ".hdf5", ".npy", ".npz"),
    *(".xls", ".xlsx", ".ods", ".sqlite", ".pkl", ".pickle", ".warc", ".wet", ".br", ".snappy", ".lzo", ".deflate"),
)
#: A file with one of these extensions is meant as data, so it is either read or refused.
DATA_EXTENSIONS = (*FORMAT_BY_EXTENSION, *ARCHIVE_EXTENSIONS, *UNSUPPORTED_EXTENSIONS)

#: Matches the start of a name such as `train-00003-of-00128.parquet`.
SHARD_NAME = re.compile(r"(?P<series>.*?)(?P<number>\d+)[-_]of[-_](?P<count>\d+)")
#: The hub appends a hash to some shards, as in `train-00000-of-00002-1f0c9e`.
_HASH_AFTER_SHARD = re.compile(r"(\d-of-\d+)-[0-9a-f]{6,}$")

_DOCUMENTATION_WORDS = (
    "readme|licen[cs]es?|unlicense|copying|copyright|notice|citation|changelog|authors|contributing|contributors|"
    "code_of_conduct|datasheet|data(set)?[-_]?card|terms[-_]of[-_]use|requirements"
)
#: A lower-case name must match in full, since `license_plates.txt` may be data and `LICENSE-MIT` is not.
_DOCUMENTATION_NAME = re.compile(
    rf"(?i:{_DOCUMENTATION_WORDS}|readme[-_.][a-z_-]+|licen[cs]e[-_.](mit|apache|cc|odc|gpl|bsd|data|code).*)"
    r"|([A-Z_-]+[-_])?(README|LICEN[CS]E|COPYING)([-_.].*)?"
)
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|config|dataset-metadata|croissant|datapackage)\.json|dummy_data\.zip"
    r"|_(success|started|committed|metadata|common_metadata)(_\d+)?"
    r"|(md5|sha\d*|check)sums?(\.\w+)?|.*\.(md5|sha\d+|crc|lock|idx\.npy|idx\.info)",
    re.IGNORECASE,
)
_CACHED_BY_DATASETS = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
#: These extensions say nothing of a format, as in `part-00000`, `data.jsonl.001` or `wiki.train.raw`.
_GENERIC_EXTENSION = re.compile(r"|\.(raw|tokens|data|dat|[-_a-z\d]*\d\d+|\d+|(jsonl?|parquet|csv|txt|part)[-_\d]\w*)")


def format_extension(path: PurePath) -> str:
    """Return the extension that tells the file's format, in small letters: `.jsonl` for `A.JSONL.gz`."""
    return _strip_compression_extension(path).suffix.lower()


def strip_extensions(path: PurePath) -> str:
    """Return the file's own name without the extensions of its format and compression: `a` for `data/a.jsonl.gz`."""
    uncompressed = _strip_compression_extension(path)
    if format_extension(path) in (*FORMAT_BY_EXTENSION, *ARCHIVE_EXTENSIONS):
        return uncompressed.stem
    return uncompressed.name


def strip_shard_hash(name: str) -> str:
    """Return `train-00000-of-00002` for `train-00000-of-00002-1f0c9e`, and any other name as it is."""
    return _HASH_AFTER_SHARD.sub(r"\1", name)


def has_generic_extension(path: PurePath) -> bool:
    """Whether the file has no extension, or one that leaves its format open, such as `.raw`, `.001` or `.train`."""
    extension = format_extension(path)
    return _GENERIC_EXTENSION.fullmatch(extension) is not None or split_mentioned_in(extension) is not None


def describe_side_file(path: PurePath) -> str | None:
    """Return a short description of a side file, such as "metadata" for `state.json`, or None for any other name."""
    is_prose = FORMAT_BY_EXTENSION.get(format_extension(path), Format.TEXT) is Format.TEXT
    if is_prose and _DOCUMENTATION_NAME.fullmatch(strip_extensions(path)):
        return "a card or licence"
    if _METADATA.fullmatch(path.name):
        return "metadata"
    if _CACHED_BY_DATASETS.fullmatch(path.name):
        return "a result that the datasets library cached"
    return None


def _strip_compression_extension(path: PurePath) -> PurePath:
    if path.suffix.lower() in CODEC_BY_EXTENSION:
        return path.with_suffix("")
    return path
