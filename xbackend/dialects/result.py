"""Format an imported job for `xb import`: as JSON, or as a TOML job file with each value's origin in a comment.

The `Draft` is the imported job. Its `values` are by dotted key, and each has an `Origin`: the flag and line, or the
reason, that gave it. Its `unsettled` entries are errors that stop `xb train` until the user resolves them, and are
printed as an `[unsettled]` table. Its `flag_outcomes` say whether each flag was mapped, has no effect, or is
unsupported.
"""

import os
from collections import defaultdict
from collections.abc import Iterator

import tomlkit

from xbackend.dialects.batch import is_derived_batch_size
from xbackend.dialects.draft import MAPPED, Draft, Origin
from xbackend.dialects.tables import FREE_FORM_TABLES, to_tables
from xbackend.dialects.values import ConfigValue
from xbackend.job.file import inline
from xbackend.job.findings import printable

#: A line is padded to this width before its comment.
_COMMENT_COLUMN = 40


def as_json(draft: Draft) -> dict[str, ConfigValue]:
    """Return the job with its origins, its dialect and the outcome of each flag, ready for `json.dumps`."""
    origins = {key: _origin_as_json(origin) for key, origin in _collect_origins(draft).items()}
    return {"job": to_tables(draft), "origins": origins, "dialect": draft.dialect, "flags": draft.flag_outcomes}


def _origin_as_json(origin: Origin) -> dict[str, ConfigValue]:
    fields: dict[str, ConfigValue] = {"origin": origin.kind, "from": origin.cause, "file": None, "line": None}
    if origin.place:
        fields["file"] = origin.place.file
        fields["line"] = origin.place.line
    return fields


def _collect_origins(draft: Draft) -> dict[str, Origin]:
    """Return the origin of each of the job's keys, including those that are unknown."""
    origins = {key: job_value.origin for key, job_value in draft.values.items()}
    for key, error in draft.unsettled.items():
        is_job_key = "." in key
        if is_job_key:
            origins[key] = Origin("unknown", error.message, error.place)
    if not draft.world_size and "cluster.devices_per_node" not in draft.values:
        origins["cluster.devices_per_node"] = Origin("unknown", "the file does not tell")
    return origins


def as_toml(draft: Draft) -> Iterator[str]:
    """Yield the lines of a job file."""
    yield from _header_lines(draft)

    origins = _collect_origins(draft)
    for name, table in to_tables(draft).items():
        yield f"\n[{name}]"
        if name == "unsettled":
            yield from _unsettled_lines(table)
        else:
            yield from _table_lines(name, table, draft=draft, origins=origins)

    yield ""
    yield from _unmapped_flag_lines(draft)


def _header_lines(draft: Draft) -> Iterator[str]:
    source = str(draft.place)
    if draft.dialect:
        source += f", in the {draft.dialect} dialect"
    yield printable(f"# Imported from {source}.")

    folder = os.path.relpath(draft.root)
    if folder == os.curdir:
        folder = "the working folder"
    yield printable(f"# Its relative paths start at {folder}: save it there.")


def _unsettled_lines(table: dict[str, ConfigValue]) -> Iterator[str]:
    yield "# `xb train` refuses the job while any of these stands. Settle each, and delete its line."
    yield "# A --set of flags.NAME is for the script, so import that again with it."
    for key, value in _flatten(table):
        yield _assignment(key, value, table_name="unsettled")


def _table_lines(
    name: str, table: dict[str, ConfigValue], *, draft: Draft, origins: dict[str, Origin]
) -> Iterator[str]:
    """Yield a table's values with their origins. A batch size that follows from the device count is commented out."""
    for key, value in _flatten(table):
        line = _assignment(key, value, table_name=name)
        dotted_key = f"{name}.{key}"
        if dotted_key in origins:
            comment = printable(str(origins[dotted_key]))
            line = f"{line:{_COMMENT_COLUMN}}  # {comment}"
        if is_derived_batch_size(draft, dotted_key):
            line = f"# {line}"
        yield line


def _assignment(key: str, value: ConfigValue, *, table_name: str) -> str:
    """Return the TOML line `key = value`. In `[env]` and `[unsettled]`, a key that contains dots is quoted."""
    if table_name in FREE_FORM_TABLES:
        key = tomlkit.key(key).as_string()
    written_value = tomlkit.item(inline(value)).as_string()
    return f"{key} = {written_value}"


def _flatten(table: dict[str, ConfigValue]) -> Iterator[tuple[str, ConfigValue]]:
    """Yield each value under its dotted key. An inner table whose keys would need quotes stays one value."""
    for key, value in table.items():
        if isinstance(value, dict) and value and all(str(name).isidentifier() for name in value):
            for inner_key, inner_value in _flatten(value):
                yield f"{key}.{inner_key}", inner_value
        else:
            yield key, value


def _unmapped_flag_lines(draft: Draft) -> Iterator[str]:
    """Yield a comment for each reason that flags were not mapped."""
    flags_by_outcome: dict[str, list[str]] = defaultdict(list)
    for flag, outcome in draft.flag_outcomes.items():
        if outcome != MAPPED:
            flags_by_outcome[outcome].append(flag)
    for outcome, flags in flags_by_outcome.items():
        yield printable(f"# {', '.join(flags)}: {outcome}")
