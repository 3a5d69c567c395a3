"""Find and parse side files: the JSON, TOML and YAML configs that an imported script names in its flags.

A file is flattened into `Setting`s with dotted names and line numbers. For example, `{"optimizer": {"lr": 1}}` gives
`optimizer.lr`, and the first `[[directory]]` table gives `directory.0.path`. A side file may be on disk, or the script
may write it itself, as with `cat <<END > ds.json`.

The `Draft` is the job under construction, which receives any messages. A `JobValue` is a flag's value with its origin.
`Text` is shell text, which has no `fragments` if nothing was written, and an `unknown_part` if only running the script
would give all of it.
"""

import bisect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.dialects.command_line import require_decoded
from xbackend.dialects.draft import Draft, JobValue
from xbackend.dialects.settings import Settings, normalize_name
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.values import Text
from xbackend.dialects.values import ConfigValue, Setting
from xbackend.errors import InputError
from xbackend.files.documents import parse_json, parse_toml, require_within_limits
from xbackend.job.findings import Place
from xbackend.secrets import masked

# A file is refused if it has more keys, more YAML aliases or deeper tables than this.
_MAX_KEYS = 5000
_MAX_ALIASES = 16
_MAX_TABLE_DEPTH = 10
# The characters of a line that are searched for keys, and that are quoted in a message.
_MAX_SEARCHED_LENGTH = 2000
_MAX_SHOWN_LENGTH = 200
#: A key before its `:` or `=`, in any of the three formats.
_KEY = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[:=]""")
_EXPONENT_NUMBER = re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$")


def find_side_file(draft: Draft, name: str) -> Path | None:
    """Return the path of a side file, or None. The job's working folder is tried first, and then the script's."""
    name = os.path.expanduser(name)
    script_folder = Path(draft.place.file).parent
    for candidate in (draft.root / name, script_folder / name, script_folder / os.path.basename(name)):
        if os.path.isfile(candidate):
            return Path(os.path.relpath(candidate))
    return None


def open_side_file(
    draft: Draft, name: JobValue | None, *, if_missing: str, key: str | None = None, is_trainer: bool = False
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

    written = draft.context.written_files.get(os.path.normpath(name.value), Text())
    require_decoded(written.unknown_part, draft.context.encoding)
    path = None if written.fragments else find_side_file(draft, name.value)
    text = read_source(path, draft.context.encoding) if path else ""

    try:
        keys = read_keys(path, text) if path else _read_written_keys(name.value, written)
    except InputError as error:
        reason = str(error).rstrip(".")
    else:
        return Settings(keys, draft, is_trainer=is_trainer)

    message = f"{name.value} is not checked, so {if_missing}: {reason}"
    fix = f"--set flags.{normalize_name(name.origin.cause)}=FILE"
    if key:
        draft.mark_unsettled(key, message, name.place, fix=f"{fix}, or --set {key}=VALUE")
    else:
        draft.warn(message, name.place, fix=fix)
    return None


def _read_written_keys(name: str, written: Text) -> list[Setting]:
    """Read a file that is not on disk from the text that the script writes to it, if there is any."""
    if not written.fragments:
        raise InputError("it is not here")
    if written.unknown_part:
        raise InputError(f"the script writes it from {written.unknown_part.text}, which is unknown")
    return read_keys(Path(name), str(written), start=written.place)


def read_lines(draft: Draft, name: str) -> list[str] | None:
    """Return the lines of a side file that are not blank, or None if the file is not here."""
    path = find_side_file(draft, name)
    if path is None:
        return None
    lines = read_source(path, draft.context.encoding).split("\n")
    return [line.strip() for line in lines if line.strip()]


def read_keys(path: Path, text: str, *, start: Place | None = None) -> list[Setting]:
    """Parse a config into settings with dotted names. `start` is the text's place, if it stands in a script."""
    start = start or Place(str(path), 1)
    lines = text.split("\n")
    lines_by_key = _index_keys(lines)

    settings: list[Setting] = []
    line_index = 0
    for name, content in _flatten(_parse(path, text), prefix=""):
        if len(settings) == _MAX_KEYS:
            raise InputError(f"{path} has more than {_MAX_KEYS:,} keys")

        # The parsers give no line numbers, but they keep the keys' order. So take the next line that mentions this
        # key, and wrap around to the first such line if there is no later one.
        mentions = lines_by_key.get(name.rpartition(".")[2])
        if mentions:
            position = bisect.bisect_left(mentions, line_index)
            line_index = mentions[position % len(mentions)]

        line_number = (start.line or 1) + line_index
        place = Place(start.file, line_number, lines[line_index][:_MAX_SHOWN_LENGTH])
        settings.append(Setting(name, content, place))
    return settings


def _index_keys(lines: list[str]) -> dict[str, list[int]]:
    """Return the indices of the lines on which each key is written."""
    lines_by_key: dict[str, list[int]] = {}
    for index, line in enumerate(lines):
        without_comment = line[:_MAX_SEARCHED_LENGTH].partition("#")[0]
        for key in _KEY.findall(without_comment):
            lines_by_key.setdefault(key, []).append(index)
    return lines_by_key


def _parse(path: Path, text: str) -> dict[str, ConfigValue]:
    """Parse TOML, JSON or YAML. Raises InputError unless the text holds a table."""
    suffix = path.suffix.lower()
    content: ConfigValue
    try:
        if suffix == ".toml":
            content = parse_toml(text, path)
        elif suffix == ".json" or text.lstrip().startswith("{"):  # CogVideo's zero2.yaml is JSON.
            content = parse_json(text, path)
        else:
            content = _parse_yaml(text)
            require_within_limits(content, path)
    except (ValueError, RecursionError) as error:
        on_one_line = " ".join(masked(str(error)).split())
        raise InputError(f"{path} cannot be parsed: {on_one_line[:_MAX_SHOWN_LENGTH]}") from None

    if not isinstance(content, dict):
        raise InputError(f"{path} holds no table of keys")
    return content


def _parse_yaml(text: str) -> ConfigValue:
    """Parse YAML. Raises ValueError if it is invalid, or has so many aliases that it could grow without bound."""
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads 1e-4 as a number, as YAML 1.2 does."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_NUMBER, list("-+0123456789"))
    try:
        alias_count = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text))
        if alias_count > _MAX_ALIASES:
            raise ValueError(f"it has more than {_MAX_ALIASES} aliases")
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _flatten(table: Mapping[ConfigValue, ConfigValue], prefix: str) -> Iterator[tuple[str, ConfigValue]]:
    """Yield each value with its dotted name. The tables in a list are named by their indices."""
    if prefix.count(".") > _MAX_TABLE_DEPTH:
        raise InputError(f"its tables are nested more than {_MAX_TABLE_DEPTH} deep")

    for key, value in table.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flatten(value, prefix=f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
