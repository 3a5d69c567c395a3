"""Reading the bytes of a file that may be compressed."""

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

from xbackend.errors import InputError

CODEC_ENDINGS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
}
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
}
PARQUET_SIGNATURE = b"PAR1\x15"
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\noid sha256:")
_CHUNK_BYTES = 1 << 20


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


def codec_of(path: Path) -> str | None:
    """How the file is compressed, by its first bytes or else by its name. None if it is not."""
    with reading(path):
        if not path.is_file():
            raise InputError(_not_a_file(path))
        with path.open("rb") as file:
            start = file.read(100)
    if _LFS_POINTER.match(start):
        raise InputError(f"{path} is a Git LFS pointer, and its data has not been downloaded. Run `git lfs pull`.")
    for codec, signature in _SIGNATURES.items():
        if signature.match(start):
            return codec
    if start.startswith(PARQUET_SIGNATURE):  # A name like `a.parquet.gzip` tells how its pages are compressed.
        return None
    codec_by_name = CODEC_ENDINGS.get(path.suffix.lower())
    if codec_by_name and not start:
        raise InputError(f"{path} cannot be read: it is empty. Download or copy it again.")
    return codec_by_name


def read_chunks(path: Path, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """The file's content, decompressed."""
    codec = codec_of(path)
    with reading(path), contextlib.closing(_open(path, codec)) as stream:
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
def reading(path: Path) -> Iterator[None]:
    """Turns what goes wrong while reading `path` into an error that names it."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"{path} cannot be read: {cause.rstrip('.')}.") from None
    except ModuleNotFoundError as error:
        raise InputError(f"reading {path} needs {error.name}, which is not installed. Install it with pip.") from None


def _not_a_file(path: Path) -> str:
    if path.is_symlink() and not path.exists():
        return f"{path} is a link to {path.readlink()}, which does not exist. Restore that file, or delete the link."
    return f"{path} is not a regular file. Save its content to one."


def _open(path: Path, codec: str | None) -> _Readable:
    if codec is None:
        return path.open("rb")
    if codec == "gzip":
        return gzip.open(path)
    if codec == "bz2":
        return bz2.open(path)
    if codec == "xz":
        return lzma.open(path)
    import pyarrow

    stream: _Readable = pyarrow.CompressedInputStream(path.open("rb"), codec)
    return stream
