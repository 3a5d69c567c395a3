"""Compute and verify the CRC-32 checksums of a checkpoint's files and of its manifest, `checkpoint.json`.

A tensor file with a flipped bit loads without an error, so only a checksum reveals the damage.
"""

import json
import time
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xbackend.errors import InputError

_BLOCK_BYTES = 1 << 20
_READER_THREADS = 8
#: The pause before each attempt to read a file. A transient error of a network file system is not damage.
_SECONDS_BEFORE_ATTEMPTS = (0, 1, 10)


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of a file's content."""
    checksum = 0
    with path.open("rb") as file:
        while True:
            block = file.read(_BLOCK_BYTES)
            if not block:
                return checksum
            checksum = zlib.crc32(block, checksum)


def compute_manifest_checksum(content: Mapping[str, object]) -> int:
    """Return the CRC-32 of a manifest's values other than "checksum". Key order and spacing make no difference."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    canonical_json = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return zlib.crc32(canonical_json.encode())


def find_checksum_mismatch(folder: Path, checksums: Mapping[str, int], names: Iterable[str]) -> str | None:
    """Return the first of the files `names` in `folder` that differs from its checksum or cannot be read, if any."""
    names = list(names)

    def is_intact(name: str) -> bool:
        return _has_checksum(folder / name, checksums[name])

    with ThreadPoolExecutor(_READER_THREADS) as readers:
        for name, intact in zip(names, readers.map(is_intact, names), strict=True):
            if not intact:
                readers.shutdown(cancel_futures=True)
                return name
    return None


def _has_checksum(path: Path, expected: int) -> bool:
    """Return whether the file can be read, in a few attempts, and has this checksum."""
    for seconds in _SECONDS_BEFORE_ATTEMPTS:
        time.sleep(seconds)
        try:
            return compute_file_checksum(path) == expected
        except PermissionError:
            raise InputError(f"cannot read {path}: permission denied. Fix its permissions.") from None
        except OSError:
            continue
    return False
