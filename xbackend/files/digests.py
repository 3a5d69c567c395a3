"""Hash large files on all cores, and cache the digests until a file changes.

Each file's digests are cached in a small JSON file in the user's cache folder. The name of that cache entry depends on
the file's path, size and timestamps, so a changed file gets a new entry.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.messages import note

#: A span is hashed in blocks of this size, so that the cores can share a large file. Every digest depends on it.
_BLOCK_BYTES = 64 * 2**20
_READ_BYTES = 2**20
#: A file below this size is not cached, because hashing it again is as fast as looking one up.
_MIN_CACHED_BYTES = 2**20
#: A file that changed less than this long ago is not cached. Some file systems round timestamps to a second or two, so
#: another change could go unnoticed.
_MIN_CACHED_AGE_SECONDS = 2
#: Hashing at least this many bytes prints a note, to explain the wait.
_MIN_BYTES_FOR_NOTE = 4 * 2**30
_MAX_THREADS = 32
_ENTRY_NAME_LENGTH = 32


@dataclass(frozen=True)
class Span:
    """A range of bytes in a file."""

    file: Path
    offsets: range

    @property
    def key(self) -> str:
        """The span's name in its file's cache entry."""
        return f"{self.offsets.start}-{self.offsets.stop}"


def user_cache() -> Path:
    """Return the folder in which xbackend caches things for this user."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "xbackend"


def file_digests(files: Sequence[Path]) -> list[str]:
    """Return the digest of each whole file. Give all the files in one call, so that the cores share them."""
    spans = []
    with _translate_read_errors():
        for file in files:
            size = file.stat().st_size
            spans.append(Span(file, range(size)))
    return span_digests(spans)


def span_digests(spans: Sequence[Span]) -> list[str]:
    """Return the digest of each span, which depends on its bytes alone. Only uncached spans are read."""
    files = dict.fromkeys(span.file for span in spans)
    with _translate_read_errors():
        entries = {file: _find_entry(file) for file in files}
        with _lock_entries(entries.values()):
            digests_by_file = {file: _read_entry(entry) for file, entry in entries.items()}
            missing = [span for span in spans if span.key not in digests_by_file[span.file]]

            for span, digest in _hash_spans(missing).items():
                digests_by_file[span.file][span.key] = digest
            for file in {span.file for span in missing}:
                _write_entry(entries[file], digests_by_file[file])

    return [digests_by_file[span.file][span.key] for span in spans]


def named_digests(file: Path, names: Sequence[str], read: Callable[[list[str]], Iterable[memoryview]]) -> list[str]:
    """Return the digests of parts of a file that are not spans of it, by the same rule and with the same cache.

    `read` is given the names of the uncached parts, and yields the bytes of each.
    """
    keys = {name: f"name:{name}" for name in names}
    with _translate_read_errors():
        entry = _find_entry(file)
        with _lock_entries([entry]):
            digests = _read_entry(entry)
            missing = [name for name, key in keys.items() if key not in digests]
            if missing:
                for name, content in zip(missing, read(missing), strict=True):
                    digests[keys[name]] = _hash_bytes(content)
                _write_entry(entry, digests)
    return [digests[keys[name]] for name in names]


def _hash_bytes(content: memoryview) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(content), _BLOCK_BYTES):
        digest.update(hashlib.sha256(content[start : start + _BLOCK_BYTES]).digest())
    return digest.hexdigest()


@contextlib.contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or 'a file'} cannot be read: {error.strerror}.") from None


def _find_entry(file: Path) -> Path | None:
    """Return the path of the file's cache entry, or None if the file is too small or too recently changed."""
    status = file.stat()
    is_fresh = abs(time.time() - status.st_ctime) < _MIN_CACHED_AGE_SECONDS
    if status.st_size < _MIN_CACHED_BYTES or is_fresh:
        return None

    # Programs cannot set ctime, so including it also detects an edit that restores mtime.
    state = (os.fsencode(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    name = hashlib.sha256(repr(state).encode()).hexdigest()[:_ENTRY_NAME_LENGTH]
    return user_cache() / "digests" / f"{name}.json"


@contextlib.contextmanager
def _lock_entries(entries: Iterable[Path | None]) -> Iterator[None]:
    """Hold a lock beside the first cache entry, if there is one.

    Under a launcher every rank asks for the same files at once. With the lock, one rank reads the files, and the
    others then find the digests in the cache.
    """
    first_entry = next(filter(None, entries), None)
    with contextlib.ExitStack() as locks:
        if first_entry is not None:
            with contextlib.suppress(OSError):  # Without a writable cache, each process reads for itself.
                first_entry.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(first_entry.with_suffix(".lock")))
        yield


def _read_entry(entry: Path | None) -> dict[str, str]:
    """Return the cached digests by `Span.key`. A missing or damaged entry has none."""
    if entry is None:
        return {}
    try:
        return dict(json.loads(entry.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_entry(entry: Path | None, digests: dict[str, str]) -> None:
    if entry is None:
        return
    with contextlib.suppress(OSError), atomic_write(entry) as temporary:
        temporary.write_text(json.dumps(digests))


def _hash_spans(spans: Sequence[Span]) -> dict[Span, str]:
    """Read the spans on all cores. A span's digest is the SHA-256 of the digests of its blocks."""
    size = sum(len(span.offsets) for span in spans)
    if size >= _MIN_BYTES_FOR_NOTE:
        note(f"fingerprinting {size / 1e9:,.0f} GB, from {spans[0].file} on. This is done once")

    hashes = {span: hashlib.sha256() for span in spans}
    blocks = []
    span_of_each_block = []
    for span in hashes:
        for block in _split_into_blocks(span):
            blocks.append(block)
            span_of_each_block.append(span)

    # Threads are enough, since reading and hashing both release the interpreter's lock.
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        block_digests = pool.map(_block_digest, blocks)
        for span, digest in zip(span_of_each_block, block_digests, strict=True):
            hashes[span].update(digest)
    return {span: span_hash.hexdigest() for span, span_hash in hashes.items()}


def _split_into_blocks(span: Span) -> list[Span]:
    starts = range(0, len(span.offsets), _BLOCK_BYTES)
    return [Span(span.file, span.offsets[start : start + _BLOCK_BYTES]) for start in starts]


def _block_digest(block: Span) -> bytes:
    """Return the SHA-256 of the block's bytes. Raises InputError if the file ends before the block does."""
    digest = hashlib.sha256()
    with block.file.open("rb") as stream:
        stream.seek(block.offsets.start)
        for start in block.offsets[::_READ_BYTES]:
            wanted = min(_READ_BYTES, block.offsets.stop - start)
            content = stream.read(wanted)
            if len(content) < wanted:
                raise InputError(f"{block.file} is cut short. Download or copy it again.")
            digest.update(content)
    return digest.digest()
