"""Reading and writing Megatron's and Paddle's token files.

`PREFIX.bin` has the tokens end to end. `PREFIX.idx` has a header and three tables: each sequence's length in tokens,
each sequence's offset in bytes, and the numbers of the sequences at which documents begin and end.
"""

import shutil
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xbackend.errors import InputError

#: Token ids, of shape (tokens,) and of any integer type.
Tokens = NDArray[np.integer[Any]]

_MAGIC = b"MMIDIDX\x00\x00"
#: The signature of Megatron's older `lazy` index format, which is refused.
_LAZY_MAGIC = b"TNTIDX"
_FORMAT_VERSION = 1
#: The binary layouts of the header, whose fields are those of `_Header`, and of one entry in each table.
_HEADER = struct.Struct("<9sQBQQ")
_LENGTH = struct.Struct("<i")
_OFFSET = struct.Struct("<q")
_BOUNDARY = struct.Struct("<q")

#: The codes 9 and 10 are Paddle's. The codes 6 and 7 are float types, which are not supported.
_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_INT32_CODE = 4
_UINT16_CODE = 8
#: Megatron stores the tokens of a smaller vocabulary in 16 bits.
_UINT16_VOCABULARY_LIMIT = 65500
#: A length must fit in an int32, so a document is cut into several sequences once it reaches half that limit.
_SEQUENCE_CUT_LENGTH = 1 << 30


class TokenFiles(NamedTuple):
    """The paths of `PREFIX.bin` and `PREFIX.idx`."""

    tokens: Path
    token_index: Path


class _Header(NamedTuple):
    magic: bytes
    version: int
    dtype_code: int
    sequence_count: int
    #: This is one more than the number of documents.
    boundary_count: int

    @property
    def dtype(self) -> np.dtype[np.integer[Any]]:
        return np.dtype(_DTYPE_BY_CODE[self.dtype_code])


def token_files(prefix: Path) -> TokenFiles:
    """Return the .bin and the .idx of `prefix`. A prefix may have dots of its own, so the extensions are appended."""
    return TokenFiles(Path(f"{prefix}.bin"), Path(f"{prefix}.idx"))


def open_tokens(prefix: Path) -> Tokens:
    """Return all the tokens, memory-mapped. Only the index's header and last entry are read, so this is fast."""
    files = token_files(prefix)
    try:
        header = _read_header(files.token_index)
        token_count = _count_tokens(files.token_index, header)
        expected_bytes = token_count * header.dtype.itemsize
        actual_bytes = files.tokens.stat().st_size
        if actual_bytes != expected_bytes:
            raise InputError(
                f"{files.tokens} has {actual_bytes:,} bytes, but its index describes {expected_bytes:,}. "
                "The pair is cut short or mismatched: copy or make it again."
            )
        if token_count == 0:
            return np.empty(0, header.dtype)  # An empty file cannot be mapped.
        return np.memmap(files.tokens, header.dtype, mode="r")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Token data needs both the .bin and the .idx.") from None


def count_documents(prefix: Path) -> int:
    """Return the number of documents in a pair of token files that `open_tokens` has accepted."""
    header = _read_header(token_files(prefix).token_index)
    return max(header.boundary_count - 1, 0)


def sample_documents(prefix: Path, count: int) -> list[Tokens]:
    """Return up to `count` evenly spaced documents of a pair of token files, as memory-mapped views."""
    tokens = open_tokens(prefix)
    index = token_files(prefix).token_index
    header = _read_header(index)
    document_count = max(header.boundary_count - 1, 0)
    count = min(count, document_count)

    documents = []
    with index.open("rb") as file:
        for sample_number in range(count):
            number = sample_number * document_count // count
            start = _read_document_start(file, header, number)
            stop = _read_document_start(file, header, number + 1)
            documents.append(tokens[start:stop] if start is not None else tokens[:0])
    return documents


def _read_document_start(file: IO[bytes], header: _Header, number: int) -> int | None:
    """Return the position of the first token of document `number`, or None if it would begin after the last token."""
    offsets_start = _HEADER.size + header.sequence_count * _LENGTH.size
    boundaries_start = offsets_start + header.sequence_count * _OFFSET.size
    sequence = _read_number(file, _BOUNDARY, position=boundaries_start + number * _BOUNDARY.size)
    if not 0 <= sequence < header.sequence_count:
        return None
    return _read_number(file, _OFFSET, position=offsets_start + sequence * _OFFSET.size) // header.dtype.itemsize


def _read_header(index: Path) -> _Header:
    """Return the index's header. Raises InputError if the index is of another kind, or is cut short."""
    with index.open("rb") as file:
        content = file.read(_HEADER.size)
    if content.startswith(_LAZY_MAGIC):
        raise InputError(f"{index} is in the old `lazy` format. Make it again with the `mmap` implementation.")
    if len(content) < _HEADER.size or not content.startswith(_MAGIC):
        raise InputError(f"{index} is not a Megatron or Paddle token index. `xb prepare` makes one from text.")

    header = _Header(*_HEADER.unpack(content))
    if header.version != _FORMAT_VERSION or header.dtype_code not in _DTYPE_BY_CODE:
        raise InputError(
            f"{index} has version {header.version} and type code {header.dtype_code}, but only version 1 with integer "
            "tokens is read. Make it again, or let `xb prepare` make one from text."
        )

    table_bytes = header.sequence_count * (_LENGTH.size + _OFFSET.size) + header.boundary_count * _BOUNDARY.size
    if index.stat().st_size < _HEADER.size + table_bytes:
        raise InputError(f"{index} is cut short. Copy or make it again.")
    return header


def _count_tokens(index: Path, header: _Header) -> int:
    """Return the number of tokens that the index describes, from its last sequence's offset and length."""
    if header.sequence_count == 0:
        return 0

    lengths_end = _HEADER.size + header.sequence_count * _LENGTH.size
    offsets_end = lengths_end + header.sequence_count * _OFFSET.size
    with index.open("rb") as file:
        last_length = _read_number(file, _LENGTH, position=lengths_end - _LENGTH.size)
        last_offset = _read_number(file, _OFFSET, position=offsets_end - _OFFSET.size)
    return last_offset // header.dtype.itemsize + last_length


def _read_number(file: IO[bytes], layout: struct.Struct, *, position: int) -> int:
    file.seek(position)
    (number,) = layout.unpack(file.read(layout.size))
    return int(number)


def write_tokens(prefix: Path, chunks: Iterable[tuple[Tokens, bool]], vocabulary: int) -> None:
    """Write token files from `chunks`, which are pairs of tokens and whether a document ends with them.

    The index is written last and renamed into place, so a pair with an index is complete.

    `vocabulary` is the tokenizer's size, which decides between 16-bit and 32-bit tokens.
    """
    dtype_code = _UINT16_CODE if vocabulary < _UINT16_VOCABULARY_LIMIT else _INT32_CODE
    dtype = np.dtype(_DTYPE_BY_CODE[dtype_code])
    files = token_files(prefix)
    unfinished_index = files.token_index.with_suffix(".partial")

    # The three tables of the index grow with the corpus, so they are buffered in temporary files.
    with (
        tempfile.TemporaryFile(dir=prefix.parent) as lengths,
        tempfile.TemporaryFile(dir=prefix.parent) as offsets,
        tempfile.TemporaryFile(dir=prefix.parent) as boundaries,
    ):
        sequence_count = 0
        document_count = 0
        sequence_offset = 0
        sequence_length = 0
        boundaries.write(_BOUNDARY.pack(0))
        with files.tokens.open("wb") as token_file:
            for tokens, ends_document in chunks:
                token_file.write(tokens.astype(dtype).tobytes())
                sequence_length += len(tokens)
                if ends_document or sequence_length >= _SEQUENCE_CUT_LENGTH:
                    lengths.write(_LENGTH.pack(sequence_length))
                    offsets.write(_OFFSET.pack(sequence_offset))
                    sequence_count += 1
                    sequence_offset += sequence_length * dtype.itemsize
                    sequence_length = 0
                if ends_document:
                    boundaries.write(_BOUNDARY.pack(sequence_count))
                    document_count += 1

        header = _Header(_MAGIC, _FORMAT_VERSION, dtype_code, sequence_count, boundary_count=document_count + 1)
        with unfinished_index.open("wb") as index_file:
            index_file.write(_HEADER.pack(*header))
            for table in (lengths, offsets, boundaries):
                table.seek(0)
                shutil.copyfileobj(table, index_file)
    unfinished_index.replace(files.token_index)
