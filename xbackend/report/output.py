"""Where the page goes. It replaces an earlier report, and nothing else."""

import os
import re
import sys
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.messages import note

#: Near the start of every report.
_MARK = b'<meta name="generator" content="xb report">'
#: HTML does not allow them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f]")


def destination(output: Path | None) -> Path | None:
    """None for standard output."""
    if output == Path("-") or (output is None and not sys.stdout.isatty()):
        return None
    path = output or Path("report.html")
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, like --output {path / 'report.html'}.")
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if _MARK not in file.read(300):
                    raise InputError(f"{path} is there already, and is no report. Use another --output.")
    except OSError as error:
        raise _unwritable(path, error) from None
    return path


def write_page(page: str, path: Path | None) -> None:
    content = _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", page).encode("utf-8", "backslashreplace")
    try:
        if path is None:
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():
            path.write_bytes(content)  # A device or a pipe.
        else:
            with atomic_write(Path(os.path.realpath(path))) as own:
                own.write_bytes(content)
            note(f"wrote {path}, {len(content) / 1e6:.2f} MB")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _unwritable(path or "standard output", error) from None


def _unwritable(place: Path | str, error: OSError) -> InputError:
    return InputError(f"cannot write to {place}: {error.strerror}. Use another --output.")
