"""The text of a script, or of a file beside one."""

import re
from pathlib import Path

from xbackend.dialects.shell.values import MOST_BYTES, beyond
from xbackend.errors import InputError
from xbackend.findings import Place
from xbackend.text_files import encoding_of


def read_source(path: Path) -> str:
    """Whatever its line ends and its comments' encoding."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise beyond(Place(str(path)), f"more than {MOST_BYTES:,} bytes")
    return re.sub("\r+\n?", "\n", content.decode(encoding_of(content), "replace")).replace("\0", "")
