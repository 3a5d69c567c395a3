"""Checksums of a checkpoint's files, which show damage that nothing else would: a flipped bit loads without a word."""

import json
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_BLOCK_BYTES, _READERS = 1 << 20, 8


def file_checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


def manifest_checksum(content: Mapping[str, Any]) -> int:
    """Of its values, however the file is laid out, but for this checksum itself."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return zlib.crc32(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


def first_mismatch(folder: Path, checksums: Mapping[str, int], names: Iterable[str]) -> str | None:
    """The first of `names` that is not as it was written, or cannot be read."""

    def mismatch(name: str) -> str | None:
        try:
            return None if file_checksum(folder / name) == checksums[name] else name
        except OSError:
            return name

    with ThreadPoolExecutor(_READERS) as readers:
        return next(filter(None, readers.map(mismatch, names)), None)
