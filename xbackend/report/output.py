"""Chooses the destination of the report, and writes it there. Only an earlier report is ever overwritten."""

import os
import re
import sys
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.messages import note

_DEFAULT_FILE_NAME = "report.html"
#: Every report has this tag within its first bytes.
_REPORT_TAG = b'<meta name="generator" content="xb report">'
_BYTES_SEARCHED_FOR_TAG = 300
#: HTML does not allow these characters.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f]")


def choose_destination(output: Path | None) -> Path | None:
    """Return the file to write for the option `--output`, or None for standard output.

    Without the option, the page goes to standard output unless that is a terminal. Raises InputError if the file
    would replace anything but a report.
    """
    is_piped = output is None and not sys.stdout.isatty()
    if is_piped or output == Path("-"):
        return None

    path = output or Path(_DEFAULT_FILE_NAME)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, like --output {path / _DEFAULT_FILE_NAME}.")
        has_content = path.is_file() and path.stat().st_size > 0
        if has_content and not _is_report(path):
            raise InputError(f"{path} already exists, and is not a report. Use another --output.")
    except OSError as error:
        raise _build_write_error(path, error) from None
    return path


def write_page(page: str, path: Path | None) -> None:
    """Write the page as UTF-8 to `path`, or to standard output if `path` is None."""
    printable_page = _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", page)
    # File names and messages may hold lone surrogates, which UTF-8 cannot encode.
    content = printable_page.encode("utf-8", "backslashreplace")
    try:
        if path is None:
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():
            path.write_bytes(content)  # A device or a pipe must be written to, not replaced.
        else:
            link_target = Path(os.path.realpath(path))
            with atomic_write(link_target) as temporary:
                temporary.write_bytes(content)
            note(f"wrote {path}, {len(content) / 1e6:.2f} MB")
    except BrokenPipeError:
        raise  # The reader has stopped reading, as `head` does. That is not a write error.
    except OSError as error:
        raise _build_write_error(path or "standard output", error) from None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _REPORT_TAG in file.read(_BYTES_SEARCHED_FOR_TAG)


def _build_write_error(target: Path | str, error: OSError) -> InputError:
    return InputError(f"cannot write to {target}: {error.strerror}. Use another --output.")
