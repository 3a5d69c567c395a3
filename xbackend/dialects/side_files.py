"""JSON, TOML and YAML files beside a script, as flat keys with their lines."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xbackend.dialects.draft import Draft, Known
from xbackend.dialects.settings import Settings, plain
from xbackend.dialects.shell.reader import read_source
from xbackend.dialects.values import Value
from xbackend.errors import InputError
from xbackend.findings import Place

_MOST_KEYS = 5000


def find(draft: Draft, name: str) -> Path | None:
    """From the working folder, as upstream would. Failing that, from the script's own."""
    name, beside = os.path.expanduser(name), Path(draft.place.file).parent
    places = (draft.root / name, beside / name, beside / os.path.basename(name))
    return next((Path(os.path.relpath(place)) for place in places if os.path.isfile(place)), None)


def open_side_file(draft: Draft, named: Known | None, gives: str, key: str | None = None) -> Settings | None:
    """Without it, the job's `key` is unsettled. `gives` is what it would have told."""
    if named is None:
        return None
    try:
        if (path := find(draft, named.value)) is None:
            raise InputError("it is not here")
        return Settings(read_keys(path), draft)
    except InputError as error:
        message = f"{named.value} is not checked, so {gives} unknown: {str(error).rstrip('.')}"
    fix = f"--set flags.{plain(named.origin.cause)}=FILE" + (f", or --set {key}=VALUE" if key else "")
    if key:
        draft.unsettle(key, message, named.origin.place, fix)
    else:
        draft.say("warning", message, named, fix)
    return None


def read_keys(path: Path, text: str | None = None) -> list[Value]:
    """Tables become dotted names, and so do lists of tables, by index."""
    text = read_source(path) if text is None else text
    lines, keys, start = text.split("\n"), list[Value](), 0
    for name, content in _flat(_parse(path, text), ""):
        if len(keys) == _MOST_KEYS:
            raise InputError(f"{path} has more than {_MOST_KEYS:,} keys")
        sought = re.compile(rf"""^[^#]*?(?<![\w-]){re.escape(name.rpartition(".")[2])}["']?\s*[:=]""")
        order = (*range(start, len(lines)), *range(start))
        start = next((index for index in order if sought.search(lines[index][:2000])), start)
        keys.append(Value(name, content, Place(str(path), start + 1, lines[start][:200])))
    return keys


def _parse(path: Path, text: str) -> Any:
    try:
        if path.suffix == ".toml":
            content = tomllib.loads(text)
        elif path.suffix == ".json" or text.lstrip().startswith("{"):
            content = json.loads(text)  # CogVideo's zero2.yaml is JSON.
        else:
            content = _yaml(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no table of keys")
    return content


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads 1e-4 as a number, as YAML 1.2 does."""

    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
    )
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _flat(table: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    if prefix.count(".") > 10:
        raise InputError("its tables are nested more than 10 deep")
    for key, value in table.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
