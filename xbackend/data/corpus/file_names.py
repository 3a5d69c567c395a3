"""Classifies files by name alone: their format, their compression, and whether they are data at all."""

import re
from enum import StrEnum
from pathlib import PurePath

from xbackend.data.split_names import split_mentioned_in

#: Ends the error about records without `data.text_key`. Pretraining on one column of a conversation would be a mistake.
CHAT_ROWS_ADVICE = 'For chat rows, set data.columns, as in { prompt = "question", completion = "answer" }.'


class Format(StrEnum):
    """A supported file format. The value is the format's name in messages."""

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
#: The extensions of data set formats that xbackend does not support.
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

_DOCUMENTATION_NAME = re.compile(
    r"""
    (?i:
        # Usual names, in any case. They must match in full, since `license_plates.txt` may be data.
        readme | licen[cs]es? | unlicense | copying | copyright | notice | citation | changelog | authors
        | contributing | contributors | code_of_conduct | datasheet | data(set)?[-_]?card | terms[-_]of[-_]use
        | requirements
        | readme[-_.][a-z_-]+                                      # readme_zh
        | licen[cs]e[-_.](mit|apache|cc|odc|gpl|bsd|data|code).*   # license-apache-2.0
    )
    | ([A-Z_-]+[-_])?(README|LICEN[CS]E|COPYING)([-_.].*)?         # In upper case: DATA_LICENSE, COPYING.LESSER
    """,
    re.VERBOSE,
)
_METADATA_NAME = re.compile(
    r"""
    (dataset_infos?|dataset_dict|state|config|dataset-metadata|croissant|datapackage)\.json
    | dummy_data\.zip
    | _(success|started|committed|metadata|common_metadata)(_\d+)?   # Markers of Spark and Hadoop: _SUCCESS
    | (md5|sha\d*|check)sums?(\.\w+)?                                # SHA256SUMS, checksums.txt
    | .*\.(md5|sha\d+|crc|lock|idx\.npy|idx\.info)                   # Sidecars of a data file: a.jsonl.md5
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CACHED_BY_DATASETS = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
#: Matches the extensions that do not identify a format.
_GENERIC_EXTENSION = re.compile(
    r"""
    \.(
        raw | tokens | data | dat
        | [-_a-z\d]*\d\d+ | \d+                       # Numbered parts: .001, .en-00001-of-00100, .1
        | (jsonl?|parquet|csv|txt|part)[-_\d]\w*      # Output of `split`: .jsonl_aa, .part-a
    )
    """,
    re.VERBOSE,
)


def format_extension(path: PurePath) -> str:
    """Return the extension that indicates the file's format, in lower case: `.jsonl` for `A.JSONL.gz`."""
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
    if not extension:
        return True
    return _GENERIC_EXTENSION.fullmatch(extension) is not None or split_mentioned_in(extension) is not None


def describe_side_file(path: PurePath) -> str | None:
    """Describe a file that accompanies a data set without being data, or return None for any other file name.

    For example, `state.json` gives "metadata", and `README.md` gives "a card or licence".
    """
    is_prose = FORMAT_BY_EXTENSION.get(format_extension(path), Format.TEXT) is Format.TEXT
    if is_prose and _DOCUMENTATION_NAME.fullmatch(strip_extensions(path)):
        return "a card or licence"
    if _METADATA_NAME.fullmatch(path.name):
        return "metadata"
    if _CACHED_BY_DATASETS.fullmatch(path.name):
        return "a result that the datasets library cached"
    return None


def _strip_compression_extension(path: PurePath) -> PurePath:
    if path.suffix.lower() in CODEC_BY_EXTENSION:
        return path.with_suffix("")
    return path
