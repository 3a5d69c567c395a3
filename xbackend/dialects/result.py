"""An imported job as tables, as JSON and as a job file with its origins in comments."""

import os
from collections.abc import Iterator
from typing import Any

import tomlkit
from pydantic import ValidationError

from xbackend.dialects.draft import Draft, Origin
from xbackend.job.credentials import REFUSAL, keys_with_credentials
from xbackend.job.file import inline
from xbackend.job.findings import printable
from xbackend.job.schema import Job

_BATCH = ("train.global_batch_size", "train.accumulation_steps")


def tables_of(draft: Draft, to_run: bool) -> dict[str, Any]:
    """`to_run` leaves out the batch size that only follows from the devices, which may change."""
    tables: dict[str, Any] = {}
    for key, known in draft.values.items():
        if not (to_run and follows(draft, key)):
            *parents, name = key.split(".", 1 if key.startswith(("env.", "unsettled.")) else -1)
            table = tables
            for parent in parents:
                table = table.setdefault(parent, {})
            table[name] = known.value
    if draft.unsettled:
        tables["unsettled"] = {key: f"{found.message}. Fix: {found.fix}" for key, found in draft.unsettled.items()}
    return {name: tables[name] for name in (*Job.model_fields, *tables) if name in tables}


def follows(draft: Draft, key: str) -> bool:
    return key in _BATCH and draft.values[key].origin.kind == "derived"


def drop_invalid(draft: Draft) -> None:
    """A value that no job may have becomes unsettled."""
    for refused in keys_with_credentials(tables_of(draft, to_run=False), draft.root):
        for key in [key for key in draft.values if f"{key}.".startswith(f"{refused}.")]:
            _drop(draft, key, f"{draft.values[key].origin.cause} gives a {key} that {REFUSAL}")
    for _ in range(10):
        try:
            Job.model_validate(tables_of(draft, to_run=False))
            return
        except ValidationError as error:
            for problem in error.errors():
                place = ".".join(map(str, problem["loc"]))
                for key in [key for key in draft.values if f"{place}.".startswith(f"{key}.")] or [
                    key for key in draft.values if key.startswith(f"{place}.")
                ][-1:]:
                    known = draft.values[key]
                    cause = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
                    _drop(draft, key, f"{known.origin.cause} gives {key} = {known.value!r}, but {cause}")


def _drop(draft: Draft, key: str, message: str) -> None:
    known = draft.values.pop(key)
    if key.startswith(("backend.", "env.", "output.")):
        draft.say("warning", f"{message}, so it is left out", known)
    else:
        draft.unsettle(key, message, known.origin.place)


def _origins(draft: Draft) -> dict[str, Origin]:
    unknown = {key: Origin("unknown", f.message, f.place) for key, f in draft.unsettled.items() if "." in key}
    if not draft.world and "cluster.devices_per_node" not in draft.values:
        unknown["cluster.devices_per_node"] = Origin("unknown", "the file does not tell")
    return {key: known.origin for key, known in draft.values.items()} | unknown


def as_json(draft: Draft) -> dict[str, Any]:
    origins = {
        key: {"origin": o.kind, "from": o.cause, "file": o.place and o.place.file, "line": o.place and o.place.line}
        for key, o in _origins(draft).items()
    }
    return {"job": tables_of(draft, to_run=False), "origins": origins, "dialect": draft.dialect, "flags": draft.fates}


def as_toml(draft: Draft) -> Iterator[str]:
    yield printable(f"# Imported from {draft.place}{f', in the {draft.dialect} dialect' * bool(draft.dialect)}.")
    where = os.path.relpath(draft.root)
    yield printable(f"# Its relative paths start at {'the working folder' if where == '.' else where}: save it there.")
    origins = _origins(draft)
    for name, table in tables_of(draft, to_run=False).items():
        yield f"\n[{name}]"
        if name == "unsettled":
            yield "# `xb train` refuses the job while any of these stands. Settle each, and delete its line."
            yield "# A --set of flags.NAME is for the script, so import that again with it."
        for key, value in _flat(table, name):
            line = f"{tomlkit.key(key).as_string() if name in ('env', 'unsettled') else key} = {_written(value)}"
            origin = origins.get(f"{name}.{key}") if name != "unsettled" else None
            is_aside = origin and f"{name}.{key}" in draft.values and follows(draft, f"{name}.{key}")
            yield "# " * bool(is_aside) + (f"{line:40}  # {printable(str(origin))}" if origin else line)
    idle: dict[str, list[str]] = {}
    for flag, fate in draft.fates.items():
        idle.setdefault(fate, []).append(flag)
    yield ""
    yield from (printable(f"# {', '.join(flags)}: {fate}") for fate, flags in idle.items() if fate != "mapped")


def _flat(table: dict[str, Any], name: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and all(str(inner).isidentifier() for inner in value) and value:
            yield from ((f"{key}.{inner}", item) for inner, item in _flat(value, name))
        else:
            yield key, value


def _written(value: Any) -> str:
    return tomlkit.item(inline(value)).as_string()
