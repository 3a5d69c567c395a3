"""Digests of every byte of large files: taken on all cores, and remembered until a file changes."""

import contextlib
import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.messages import note

#: A span is hashed in blocks of this size, so that the cores can share a large file. Every digest depends on it.
_BLOCK_BYTES = 1 << 26
_READ_BYTES = 1 << 20
#: Reading a smaller file again costs no more than looking it up.
_REMEMBERED_BYTES = 1 << 20
#: Some file systems keep times to the second or two, so a file this fresh could change again with no trace in them.
_SETTLED_SECONDS = 2
#: From this much on, the user is told what the wait is for.
_ANNOUNCED_BYTES = 1 << 32
_MOST_THREADS = 32


@dataclass(frozen=True)
class Span:
    """Some bytes of a file."""

    file: Path
    offsets: range

    @property
    def key(self) -> str:
        """Its name among the remembered digests of its file."""
        return f"{self.offsets.start}-{self.offsets.stop}"


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xbackend"


def file_digests(files: Sequence[Path]) -> list[str]:
    """The digest of each whole file. Give all the files in one call, so that the cores share them."""
    with _reading():
        spans = [Span(file, range(file.stat().st_size)) for file in files]
    return span_digests(spans)


def span_digests(spans: Sequence[Span]) -> list[str]:
    """The digest of each span, which depends on its bytes alone."""
    with _reading():
        memos = {file: _memo_of(file) for file in dict.fromkeys(span.file for span in spans)}
        with _one_process_at_a_time(memos):
            known = {file: _recall(memo) for file, memo in memos.items()}
            missing = [span for span in spans if span.key not in known[span.file]]
            for span, digest in _hashed(missing).items():
                known[span.file][span.key] = digest
            for file in {span.file for span in missing}:
                _remember(memos[file], known[file])
    return [known[span.file][span.key] for span in spans]


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or 'a file'} cannot be read: {error.strerror}.") from None


def _memo_of(file: Path) -> Path | None:
    """Where the digests of the file, as it is now, are remembered. None if they are not to be."""
    status = file.stat()
    if status.st_size < _REMEMBERED_BYTES or abs(time.time() - status.st_ctime) < _SETTLED_SECONDS:
        return None
    # No program can set the time of the last change, so this also sees an edit that restores the modification time.
    state = (os.fsencode(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return user_cache() / "digests" / f"{hashlib.sha256(repr(state).encode()).hexdigest()[:32]}.json"


@contextlib.contextmanager
def _one_process_at_a_time(memos: dict[Path, Path | None]) -> Iterator[None]:
    """Under a launcher every rank asks for the same files at once. One reads them, and the others then recall."""
    first = next((memo for memo in memos.values() if memo), None)
    with contextlib.ExitStack() as locks:
        if first:
            with contextlib.suppress(OSError):  # Without a writable cache, each process reads for itself.
                first.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(first.with_suffix(".lock")))
        yield


def _recall(memo: Path | None) -> dict[str, str]:
    if memo is None:
        return {}
    try:
        return dict(json.loads(memo.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _remember(memo: Path | None, digests: dict[str, str]) -> None:
    if memo is None:
        return
    with contextlib.suppress(OSError), atomic_write(memo) as own:
        own.write_text(json.dumps(digests))


def _hashed(spans: Sequence[Span]) -> dict[Span, str]:
    """Each span's digest is that of the digests of its blocks."""
    size = sum(len(span.offsets) for span in spans)
    if size >= _ANNOUNCED_BYTES:
        note(f"fingerprinting {size / 1e9:,.0f} GB, from {spans[0].file} on. This is done once")
    blocks = [(span, block) for span in dict.fromkeys(spans) for block in _blocks(span)]
    hashes: dict[Span, hashlib._Hash] = defaultdict(hashlib.sha256)
    # Reading and hashing both release the interpreter's lock.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        digests = pool.map(_block_digest, [block for _, block in blocks])
        for (span, _), digest in zip(blocks, digests, strict=True):
            hashes[span].update(digest)
    return {span: hashes[span].hexdigest() for span in spans}


def _blocks(span: Span) -> list[Span]:
    starts = range(0, len(span.offsets), _BLOCK_BYTES)
    return [Span(span.file, span.offsets[start : start + _BLOCK_BYTES]) for start in starts]


def _block_digest(block: Span) -> bytes:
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
