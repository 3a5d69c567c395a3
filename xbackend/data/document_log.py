"""The digest and the length of each tokenized document, kept beside the token files for finding duplicates."""

import hashlib
import struct
from collections import deque
from pathlib import Path
from typing import BinaryIO

import numpy as np

from xbackend.data.corpus.passages import Passage

#: A log is an array of these, in the order of the documents.
DOCUMENT_RECORD = np.dtype([("digest", "<u8"), ("tokens", "<i8")])
#: The same layout for writing. Packing cuts a digest to its first 8 bytes.
_PACKED_RECORD = struct.Struct("<8sq")


def log_path(prefix: Path) -> Path:
    return prefix.with_suffix(".documents")


class DocumentLogWriter:
    """Writes a log from the passages that go into the tokenizer and the tokens that come out, a batch later."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self._digests_awaiting_tokens: deque[bytes] = deque()
        self._token_count = 0

    def add_passage(self, passage: Passage) -> None:
        """Hash the passage. White space around a document does not count, since exports add and drop it."""
        text = passage.text
        if passage.starts_document:
            text = text.lstrip()
        if passage.ends_document:
            text = text.rstrip()
        self._hash.update(text.encode())

        if passage.ends_document:
            self._digests_awaiting_tokens.append(self._hash.digest())
            self._hash = hashlib.sha256()

    def add_tokens(self, count: int, *, ends_document: bool) -> None:
        """Count tokens towards the oldest open document, and write its record when it ends."""
        self._token_count += count
        if ends_document:
            digest = self._digests_awaiting_tokens.popleft()
            self._file.write(_PACKED_RECORD.pack(digest, self._token_count))
            self._token_count = 0
