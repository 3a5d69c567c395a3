"""Checksums of a checkpoint's files, which show damage that nothing else would: a flipped bit loads without a word."""

import json
import time
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from xbackend.errors import InputError

_BLOCK_BYTES, _READERS = 1 << 20, 8
#: Seconds before each try. A network file system's passing error is no damage.
_PAUSES = (0, 1, 10)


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
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                return None if file_checksum(folder / name) == checksums[name] else name
            except PermissionError:
                raise InputError(f"{folder / name} may not be read. Mend its permissions.") from None
            except OSError:
                continue
        return name

    with ThreadPoolExecutor(_READERS) as readers:
        return next(filter(None, readers.map(mismatch, names)), None)
