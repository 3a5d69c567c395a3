"""Reads and decodes a shell script, or a file that a script refers to, such as a DeepSpeed configuration."""

import re
from pathlib import Path

import webencodings

from xbackend.dialects.shell.limits import MAX_SCRIPT_BYTES, make_limit_error
from xbackend.errors import InputError
from xbackend.files.text import decode, make_decode_error
from xbackend.job.findings import SourceLocation

#: The character that replaces make_decode_error bytes in a script's text.
UNDECODABLE = "\ufffd"
#: Matches what the `surrogateescape` error handler produces for an make_decode_error byte.
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\0-\x7f]")


def read_source(path: Path, encoding: str | None = None, *, is_script: bool = False) -> str:
    """Return a file's text with Unix line endings and without NULs. `encoding` defaults to UTF-8.

    Undecodable bytes raise InputError, unless `is_script` is set. In a script they are often only in comments, so they
    become UNDECODABLE, which is reported only if it ends up in a value.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(content) > MAX_SCRIPT_BYTES:
        raise make_limit_error(SourceLocation(str(path)), f"more than {MAX_SCRIPT_BYTES:,} bytes")
    decoder = _decode_script if is_script else decode
    text = decoder(content, path, encoding or "utf-8")
    return re.sub("\r+\n?", "\n", text).replace("\0", "")


def _decode_script(content: bytes, path: Path, encoding: str) -> str:
    """Decode a script. If any byte does not decode, every character beyond ASCII becomes UNDECODABLE."""
    try:
        text: str = webencodings.decode(content, encoding, errors="surrogateescape")[0]
    except UnicodeDecodeError as error:  # Damaged UTF-16 has no bytes to escape.
        raise make_decode_error(str(path), error.encoding) from None
    if _ESCAPED_BYTE.search(text):
        # The file has another encoding, so what did decode did so by chance: GBK's bytes are often valid UTF-8.
        return _BEYOND_ASCII.sub(UNDECODABLE, text)
    return text
