"""Megatron's and Paddle's token files: `PREFIX.bin` has the tokens end to end, and `PREFIX.idx` describes them."""

import shutil
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend.errors import InputError

_MAGIC = b"MMIDIDX\x00\x00"
#: Magic, version, type code, number of sequences, length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
#: 9 and 10 are Paddle's. 6 and 7 are floats, which hold no tokens.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
#: The index has 32 bits for a length.
_LONGEST_SEQUENCE = (1 << 31) - 1


def token_files(prefix: Path) -> tuple[Path, Path]:
    """A prefix may have dots of its own, so the endings are appended."""
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def open_tokens(prefix: Path) -> NDArray[Any]:
    """All the tokens, memory-mapped. Only the two ends of the index are read, so any size opens at once."""
    tokens, index = token_files(prefix)
    try:
        dtype, count = _read_index(index)
        size = tokens.stat().st_size
        if size != count * dtype.itemsize:
            raise InputError(
                f"{tokens} has {size:,} bytes, but its index describes {count * dtype.itemsize:,}. "
                "The pair is cut short or mismatched: copy or make it again."
            )
        return np.memmap(tokens, dtype, mode="r") if count else np.empty(0, dtype)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Token data needs both the .bin and the .idx.") from None


def count_documents(prefix: Path) -> int:
    """Of a pair that `open_tokens` has accepted."""
    with token_files(prefix)[1].open("rb") as file:
        *_, boundaries = _HEADER.unpack(file.read(_HEADER.size))
    return max(int(boundaries) - 1, 0)


def _read_index(path: Path) -> tuple[np.dtype[Any], int]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if header.startswith(b"TNTIDX"):
            raise InputError(f"{path} is in the old `lazy` format. Make it again with the `mmap` implementation.")
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise InputError(f"{path} is not a Megatron or Paddle token index. `xb prepare` makes one from text.")
        _, version, code, sequences, documents = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise InputError(f"{path} has version {version} and type code {code}; expected version 1 and integers.")
        if path.stat().st_size < _HEADER.size + 12 * sequences + 8 * documents:
            raise InputError(f"{path} is cut short. Copy or make it again.")
        dtype = np.dtype(_TYPES[code])
        if sequences == 0:
            return dtype, 0
        file.seek(_HEADER.size + 4 * (sequences - 1))
        (last_length,) = struct.unpack("<i", file.read(4))
        file.seek(_HEADER.size + 4 * sequences + 8 * (sequences - 1))
        (last_offset,) = struct.unpack("<q", file.read(8))
    return dtype, last_offset // dtype.itemsize + last_length


def write_tokens(prefix: Path, pieces: Iterable[tuple[NDArray[Any], bool]], vocabulary: int) -> None:
    """Write `pieces` of documents, each with whether it ends one. The index appears last, and only when whole."""
    code = 8 if vocabulary < 65500 else 4
    dtype = np.dtype(_TYPES[code])
    tokens, index = token_files(prefix)
    unfinished = index.with_suffix(".partial")
    # The three tables of the index grow with the corpus, so they wait on disk.
    with (
        tempfile.TemporaryFile(dir=prefix.parent) as lengths,
        tempfile.TemporaryFile(dir=prefix.parent) as offsets,
        tempfile.TemporaryFile(dir=prefix.parent) as boundaries,
    ):
        sequences = 0
        documents = 0
        offset = 0
        length = 0
        boundaries.write(struct.pack("<q", 0))
        with tokens.open("wb") as file:
            for piece, ends_document in pieces:
                file.write(piece.astype(dtype).tobytes())
                length += len(piece)
                if ends_document or length > _LONGEST_SEQUENCE // 2:
                    lengths.write(struct.pack("<i", length))
                    offsets.write(struct.pack("<q", offset))
                    sequences += 1
                    offset += length * dtype.itemsize
                    length = 0
                if ends_document:
                    boundaries.write(struct.pack("<q", sequences))
                    documents += 1
        with unfinished.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, 1, code, sequences, documents + 1))
            for table in (lengths, offsets, boundaries):
                table.seek(0)
                shutil.copyfileobj(table, file)
    unfinished.replace(index)
