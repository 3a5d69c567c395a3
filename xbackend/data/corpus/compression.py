"""Reads the bytes of a data file, decompressing gzip, bzip2, xz, zstd and lz4 on the fly.

The codec is detected from the file's signature (its magic bytes), with the extension as a fallback. Read failures are
raised as InputError, with the file's path in the message.
"""

import bz2
import contextlib
import gzip
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from xbackend.data.corpus.file_names import CODEC_BY_EXTENSION
from xbackend.errors import InputError

PARQUET_SIGNATURE = b"PAR1\x15"
_SIGNATURE_BY_CODEC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
}
#: Matches the stub that Git LFS leaves in place of a file that has not been downloaded.
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\noid sha256:")
_HEADER_BYTES = 100
_CHUNK_BYTES = 1 << 20


class _ByteStream(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


def detect_codec(path: Path) -> str | None:
    """Return how the file is compressed, by its first bytes or else by its name, or None if it is not compressed.

    Raises InputError for a dangling link, a Git LFS pointer, and an empty file that is named as compressed.
    """
    signature = _read_signature(path)
    for codec, pattern in _SIGNATURE_BY_CODEC.items():
        if pattern.match(signature):
            return codec

    # A name like `a.parquet.gzip` tells how the pages inside the file are compressed.
    if signature.startswith(PARQUET_SIGNATURE):
        return None

    codec_by_name = CODEC_BY_EXTENSION.get(path.suffix.lower())
    if codec_by_name and not signature:
        raise InputError(f"{path} cannot be read: it is empty. Download or copy it again.")
    return codec_by_name


def require_real_file(path: Path) -> None:
    """Raise InputError if `path` is a dangling link, a Git LFS pointer, or not a regular file."""
    _read_signature(path)


def read_chunks(path: Path, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """Yield the file's decompressed content, up to `size` bytes at a time."""
    codec = detect_codec(path)
    with translate_read_errors(path), contextlib.closing(_open(path, codec)) as stream:
        while True:
            chunk = stream.read(size)
            if not chunk:
                return
            yield chunk


@contextlib.contextmanager
def temporary_file(chunks: Iterable[bytes], folder: Path) -> Iterator[Path]:
    """Write `chunks` to a hidden file in `folder`, which is deleted on leaving the context."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        file.writelines(chunks)
        file.flush()
        yield Path(file.name)


@contextlib.contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read or decompress `path`, or to import the library for it, into an InputError."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"{path} cannot be read: {cause.rstrip('.')}.") from None
    except ModuleNotFoundError as error:
        raise InputError(f"reading {path} needs {error.name}, which is not installed. Install it with pip.") from None


def _read_signature(path: Path) -> bytes:
    """Return the first bytes of a regular file that has its own content. Raises InputError for anything else."""
    with translate_read_errors(path):
        if path.is_symlink() and not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which does not exist. Restore that file, or delete the link."
            )
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save its content to one.")
        with path.open("rb") as file:
            signature = file.read(_HEADER_BYTES)

    if _LFS_POINTER.match(signature):
        raise InputError(f"{path} is a Git LFS pointer, and its data has not been downloaded. Run `git lfs pull`.")
    return signature


def _open(path: Path, codec: str | None) -> _ByteStream:
    """Open the file for reading decompressed bytes. `codec` is None for an uncompressed file."""
    if codec is None:
        return path.open("rb")
    if codec == "gzip":
        return gzip.open(path)
    if codec == "bz2":
        return bz2.open(path)
    if codec == "xz":
        return lzma.open(path)

    import pyarrow  # The standard library has neither zstd nor lz4.

    stream: _ByteStream = pyarrow.CompressedInputStream(path.open("rb"), codec)
    return stream
