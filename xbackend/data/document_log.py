"""Writes the document log, `PREFIX.documents`: a digest and a token count for each tokenized document.

The log lets duplicate documents be found without reading their text again.
"""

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
    """Return the path of the document log for the token files `PREFIX.bin` and `PREFIX.idx`."""
    return prefix.with_suffix(".documents")


class DocumentLogWriter:
    """Writes one record per document while a corpus is tokenized.

    The tokenizer works in batches, so several documents may enter through `add_passage` before the first one's tokens
    arrive through `add_tokens`. Their digests wait in a queue. Both methods must see documents in the same order.
    """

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
