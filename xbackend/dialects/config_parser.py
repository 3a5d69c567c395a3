"""Parse a JSON, TOML or YAML config into a flat list of `Setting`s with dotted names and line numbers.

For example, `{"optimizer": {"lr": 1}}` gives `optimizer.lr`, and the `path` of the first `[[directory]]` table gives
`directory.0.path`.
"""

import bisect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.dialects.values import ConfigValue, Setting
from xbackend.errors import InputError
from xbackend.files.documents import parse_json, parse_toml, require_within_limits
from xbackend.job.findings import SourceLocation
from xbackend.secrets import mask_secrets

# A file is refused if it has more keys, more YAML aliases or deeper tables than this.
_MAX_KEYS = 5000
_MAX_ALIASES = 16
_MAX_TABLE_DEPTH = 10
# The characters of a line that are searched for keys, and that are quoted in a message.
_MAX_SEARCHED_LENGTH = 2000
_MAX_SHOWN_LENGTH = 200
#: Matches the key in TOML's `lr =`, YAML's `lr:` and JSON's `"lr":`.
_KEY = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[:=]""")
#: Matches a number such as `1e-4`, which PyYAML would otherwise read as a string.
_EXPONENT_NUMBER = re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$")


def parse_config(path: Path, text: str, *, start: SourceLocation | None = None) -> list[Setting]:
    """Return a setting for each value in the config `text`. Raises InputError if it is invalid or too large.

    Args:
        path: The config's name. Its extension selects the format.
        text: The config's content.
        start: The script line on which `text` begins, if the script embeds the config in a here-document.
    """
    start = start or SourceLocation(str(path), 1)
    lines = text.split("\n")
    lines_by_key = _index_keys(lines)

    settings: list[Setting] = []
    line_index = 0
    for name, content in _flatten(_parse_table(path, text), prefix=""):
        if len(settings) == _MAX_KEYS:
            raise InputError(f"{path} has more than {_MAX_KEYS:,} keys")

        # The parsers give no line numbers, but they keep the keys' order. So take the next line that mentions this
        # key, and wrap around to the first such line if there is no later one.
        mentions = lines_by_key.get(name.rpartition(".")[2])
        if mentions:
            position = bisect.bisect_left(mentions, line_index)
            line_index = mentions[position] if position < len(mentions) else mentions[0]

        line_number = (start.line or 1) + line_index
        location = SourceLocation(start.file, line_number, lines[line_index][:_MAX_SHOWN_LENGTH])
        settings.append(Setting(name, content, location))
    return settings


def _index_keys(lines: list[str]) -> dict[str, list[int]]:
    """Return the indices of the lines on which each key is written."""
    lines_by_key: dict[str, list[int]] = {}
    for index, line in enumerate(lines):
        without_comment = line[:_MAX_SEARCHED_LENGTH].partition("#")[0]
        for key in _KEY.findall(without_comment):
            lines_by_key.setdefault(key, []).append(index)
    return lines_by_key


def _parse_table(path: Path, text: str) -> dict[str, ConfigValue]:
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
        on_one_line = " ".join(mask_secrets(str(error)).split())
        raise InputError(f"{path} cannot be parsed: {on_one_line[:_MAX_SHOWN_LENGTH]}") from None

    if not isinstance(content, dict):
        raise InputError(f"{path} does not contain a table of keys")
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
