"""A digest covers every byte, and is remembered until its file changes."""

import hashlib
import os
import random
from pathlib import Path

import pytest

from xbackend.errors import InputError
from xbackend.files import digests
from xbackend.files.digests import Span, file_digests, span_digests

CONTENT = random.Random(0).randbytes(1000)
BLOCK_BYTES = 300


@pytest.fixture
def file(monkeypatch):
    """A file of several blocks, whose digests are remembered."""
    monkeypatch.setattr(digests, "_BLOCK_BYTES", BLOCK_BYTES)
    monkeypatch.setattr(digests, "_READ_BYTES", 70)
    monkeypatch.setattr(digests, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "_MIN_CACHED_AGE_SECONDS", 0)
    Path("file").write_bytes(CONTENT)
    return Path("file")


def expected_digest(content):
    """Return the SHA-256 of the SHA-256s of the content's blocks."""
    block_digests = b""
    for start in range(0, len(content), BLOCK_BYTES):
        block = content[start : start + BLOCK_BYTES]
        block_digests += hashlib.sha256(block).digest()
    return hashlib.sha256(block_digests).hexdigest()


def test_a_digest_is_that_of_the_digests_of_its_blocks(file):
    ranges = [range(1000), range(10, 611), range(10, 611), range(5, 5)]
    wanted = [expected_digest(CONTENT[offsets.start : offsets.stop]) for offsets in ranges]
    assert span_digests([Span(file, offsets) for offsets in ranges]) == wanted


def test_a_file_is_read_once(file, monkeypatch):
    file_digests([file])
    monkeypatch.setattr(digests, "_block_digest", lambda block: pytest.fail("it was read again"))
    assert file_digests([file]) == [expected_digest(CONTENT)]


def test_an_edit_that_keeps_the_size_and_the_modification_time_is_seen(file):
    before = file.stat()
    file_digests([file])

    # The file system's clock is coarse, so the edit is repeated until that clock has moved.
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(CONTENT[::-1])
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digests([file]) == [expected_digest(CONTENT[::-1])]


def test_digests_work_without_a_writable_cache(file, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(file.absolute()))
    assert file_digests([file]) == [expected_digest(CONTENT)]


def test_a_missing_or_truncated_file_raises_an_error(file):
    with pytest.raises(InputError, match="absent cannot be read"):
        file_digests([Path("absent")])
    with pytest.raises(InputError, match="file is cut short"):
        span_digests([Span(file, range(2000))])
