"""JSON, TOML and YAML files beside a script, as flat keys with their lines."""

import bisect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xbackend.dialects.draft import Draft, Known
from xbackend.dialects.settings import Settings, plain, require_decoded
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.values import Text
from xbackend.dialects.values import Value
from xbackend.errors import InputError
from xbackend.files.documents import parse_json, parse_toml, require_within_limits
from xbackend.job.findings import Place
from xbackend.secrets import masked

_MOST_KEYS, _MOST_ALIASES = 5000, 16


def find(draft: Draft, name: str) -> Path | None:
    """From the working folder, as upstream would. Failing that, from the script's own."""
    name, beside = os.path.expanduser(name), Path(draft.place.file).parent
    places = (draft.root / name, beside / name, beside / os.path.basename(name))
    return next((Path(os.path.relpath(place)) for place in places if os.path.isfile(place)), None)


def open_side_file(
    draft: Draft, named: Known | None, gives: str, key: str | None = None, is_trainers: bool = False
) -> Settings | None:
    """Without it, the job's `key` is unsettled. `gives` is what it would have told.

    Raises InputError for a file that is here but cannot be read as text.
    """
    if named is None:
        return None
    written = draft.given.written.get(os.path.normpath(named.value), Text())
    require_decoded(written.gap, draft.given.encoding)
    path = None if written.pieces else find(draft, named.value)
    text = read_source(path, draft.given.encoding) if path else ""
    try:
        if written.pieces:
            if written.gap:
                raise InputError(f"the script writes it from {written.gap.text}, which is unknown")
            keys = read_keys(Path(named.value), str(written), written.pieces[0].place)
        elif path:
            keys = read_keys(path, text)
        else:
            raise InputError("it is not here")
        return Settings(keys, draft, is_trainers)
    except InputError as error:
        message = f"{named.value} is not checked, so {gives} unknown: {str(error).rstrip('.')}"
    fix = f"--set flags.{plain(named.origin.cause)}=FILE"
    if key:
        draft.unsettle(key, message, named.origin.place, f"{fix}, or --set {key}=VALUE")
    else:
        draft.say("warning", message, named, fix)
    return None


def read_lines(draft: Draft, name: str) -> list[str] | None:
    """Those of a side file that are not blank. None if it is not here."""
    path = find(draft, name)
    if path is None:
        return None
    lines = read_source(path, draft.given.encoding).split("\n")
    return [line.strip() for line in lines if line.strip()]


def read_keys(path: Path, text: str, top: Place | None = None) -> list[Value]:
    """Tables become dotted names, and so do lists of tables, by index. `top` is where a script has the text."""
    top = top or Place(str(path), 1)
    lines, keys, index = text.split("\n"), list[Value](), 0
    indices: dict[str, list[int]] = {}
    for number, line in enumerate(lines):
        for word in re.findall(r"""(?<![\w-])([\w-]+)["']?\s*[:=]""", line[:2000].partition("#")[0]):
            indices.setdefault(word, []).append(number)
    for name, content in _flat(_parse(path, text), ""):
        if len(keys) == _MOST_KEYS:
            raise InputError(f"{path} has more than {_MOST_KEYS:,} keys")
        if found := indices.get(name.rpartition(".")[2]):
            index = found[bisect.bisect_left(found, index) % len(found)]
        keys.append(Value(name, content, Place(top.file, (top.line or 1) + index, lines[index][:200])))
    return keys


def _parse(path: Path, text: str) -> Any:
    try:
        if path.suffix.lower() == ".toml":
            content = parse_toml(text, path)
        elif path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            content = parse_json(text, path)  # CogVideo's zero2.yaml is JSON.
        else:
            content = _yaml(text)
            require_within_limits(content, path)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed: {' '.join(masked(str(error)).split())[:200]}") from None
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
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:
            raise ValueError(f"it has more than {_MOST_ALIASES} aliases")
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
