"""Find and open side files: the JSON, TOML and YAML configs that an imported script names in its flags.

A side file may be on disk, or the script may write it itself, as with `cat <<END > ds.json`.
"""

import os
from pathlib import Path

from xbackend.dialects.command_line import require_decoded
from xbackend.dialects.config_parser import parse_config
from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import Settings, normalize_name
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.values import Setting
from xbackend.errors import InputError


def find_side_file(draft: JobDraft, name: str) -> Path | None:
    """Return the path of a side file, or None. The job's working folder is tried first, and then the script's."""
    name = os.path.expanduser(name)
    script_folder = Path(draft.location.file).parent
    for candidate in (draft.root / name, script_folder / name, script_folder / os.path.basename(name)):
        if os.path.isfile(candidate):
            return Path(os.path.relpath(candidate))
    return None


def open_side_file(
    draft: JobDraft, name: SourcedValue | None, *, if_missing: str, key: str | None = None, is_trainer: bool = False
) -> Settings | None:
    """Return the keys of a side file. Text that the script writes to it takes precedence over the file on disk.

    Args:
        draft: The job under construction.
        name: The file's path, as read from a flag. None means that the script names no file.
        if_missing: The consequence of not reading the file, for the message, such as "the data is unknown".
        key: The job key that gets an error if the file is missing or invalid. Without one, there is only a warning.
        is_trainer: Whether the file has the trainer's own settings, to which the user's `--set flags.NAME` are added.

    Returns:
        None if no file is named, or if it is missing or invalid. A file that does not decode raises InputError.
    """
    if name is None:
        return None

    written = draft.context.written_files.get(os.path.normpath(name.value), SymbolicText())
    require_decoded(written.unknown_part, draft.context.encoding)
    path = None if written.fragments else find_side_file(draft, name.value)
    text = read_source(path, draft.context.encoding) if path else ""

    try:
        keys = parse_config(path, text) if path else _parse_written_file(name.value, written)
    except InputError as error:
        reason = str(error).rstrip(".")
    else:
        return Settings(keys, draft, is_trainer=is_trainer)

    message = f"{name.value} is not checked, so {if_missing}: {reason}"
    fix = f"--set flags.{normalize_name(name.origin.cause)}=FILE"
    if key:
        draft.add_error(key, message, name.location, fix=f"{fix}, or --set {key}=VALUE")
    else:
        draft.warn(message, name.location, fix=fix)
    return None


def _parse_written_file(name: str, written: SymbolicText) -> list[Setting]:
    """Parse the text that the script writes to the file `name`. Raises InputError if it is empty or unknown."""
    if not written.fragments:
        raise InputError("it is not here")
    if written.unknown_part:
        raise InputError(f"the script writes it from {written.unknown_part.text}, which is unknown")
    return parse_config(Path(name), str(written), start=written.location)


def read_lines(draft: JobDraft, name: str) -> list[str] | None:
    """Return the lines of a side file that are not blank, or None if the file is not here."""
    path = find_side_file(draft, name)
    if path is None:
        return None
    lines = read_source(path, draft.context.encoding).split("\n")
    return [line.strip() for line in lines if line.strip()]


def join_path(folder: SourcedValue | None, name: SourcedValue | None) -> SourcedValue | None:
    """Return the path `folder/name`, with the origin of `name`, or None if either part is missing."""
    if not folder or not name:
        return None
    return name.with_value(os.path.join(folder.value, name.value))
