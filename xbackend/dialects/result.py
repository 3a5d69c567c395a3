"""Format an imported job for `xb import`: as JSON, or as a TOML job file with each value's origin in a comment.

    [optimizer]
    lr = 0.0001    # stated at pretrain.sh:12: --lr

The draft's errors are printed as an `[unsettled]` table, which stops `xb train` until the user resolves them.
"""

import os
from collections import defaultdict
from collections.abc import Iterator

import tomlkit

from xbackend.dialects.batch import is_derived_batch_size
from xbackend.dialects.draft import MAPPED, JobDraft, Origin
from xbackend.dialects.tables import FREE_FORM_TABLES, to_tables
from xbackend.dialects.values import ConfigValue
from xbackend.job.findings import replace_control_characters
from xbackend.job.toml_writing import to_inline_toml

#: A line is padded to this width before its comment.
_COMMENT_COLUMN = 40


def format_json(draft: JobDraft) -> dict[str, ConfigValue]:
    """Return the job with its origins, its dialect and the outcome of each flag, ready for `json.dumps`."""
    origins = {key: _origin_as_json(origin) for key, origin in _collect_origins(draft).items()}
    return {"job": to_tables(draft), "origins": origins, "dialect": draft.dialect, "flags": draft.flag_outcomes}


def _origin_as_json(origin: Origin) -> dict[str, ConfigValue]:
    fields: dict[str, ConfigValue] = {"origin": origin.kind, "from": origin.cause, "file": None, "line": None}
    if origin.location:
        fields["file"] = origin.location.file
        fields["line"] = origin.location.line
    return fields


def _collect_origins(draft: JobDraft) -> dict[str, Origin]:
    """Return the origin of each of the job's keys, including those that are unknown."""
    origins = {key: entry.origin for key, entry in draft.values.items()}
    for key, error in draft.unsettled.items():
        is_job_key = "." in key
        if is_job_key:
            origins[key] = Origin("unknown", error.message, error.location)
    if not draft.world_size and "cluster.devices_per_node" not in draft.values:
        origins["cluster.devices_per_node"] = Origin("unknown", "the file does not state it")
    return origins


def format_toml(draft: JobDraft) -> Iterator[str]:
    """Yield the lines of a job file."""
    yield from _format_header(draft)

    origins = _collect_origins(draft)
    for name, table in to_tables(draft).items():
        yield f"\n[{name}]"
        if name == "unsettled":
            yield from _format_errors(table)
        else:
            yield from _format_table(name, table, draft=draft, origins=origins)

    yield ""
    yield from _format_unmapped_flags(draft)


def _format_header(draft: JobDraft) -> Iterator[str]:
    source = str(draft.location)
    if draft.dialect:
        source += f", in the {draft.dialect} dialect"
    yield replace_control_characters(f"# Imported from {source}.")

    folder = os.path.relpath(draft.root)
    if folder == os.curdir:
        folder = "the working folder"
    yield replace_control_characters(f"# Its relative paths start at {folder}: save it there.")


def _format_errors(table: dict[str, ConfigValue]) -> Iterator[str]:
    yield "# `xb train` refuses the job while any of these stands. Settle each, and delete its line."
    yield "# A --set of flags.NAME is for the script, so import that again with it."
    for key, value in _flatten(table):
        yield _format_assignment(key, value, table_name="unsettled")


def _format_table(
    name: str, table: dict[str, ConfigValue], *, draft: JobDraft, origins: dict[str, Origin]
) -> Iterator[str]:
    """Yield a table's values with their origins. A batch size that follows from the device count is commented out."""
    for key, value in _flatten(table):
        line = _format_assignment(key, value, table_name=name)
        dotted_key = f"{name}.{key}"
        if dotted_key in origins:
            comment = replace_control_characters(str(origins[dotted_key]))
            line = f"{line:{_COMMENT_COLUMN}}  # {comment}"
        if is_derived_batch_size(draft, dotted_key):
            line = f"# {line}"
        yield line


def _format_assignment(key: str, value: ConfigValue, *, table_name: str) -> str:
    """Return the TOML line `key = value`. In `[env]` and `[unsettled]`, a key that contains dots is quoted."""
    if table_name in FREE_FORM_TABLES:
        key = tomlkit.key(key).as_string()
    written_value = tomlkit.item(to_inline_toml(value)).as_string()
    return f"{key} = {written_value}"


def _flatten(table: dict[str, ConfigValue]) -> Iterator[tuple[str, ConfigValue]]:
    """Yield each value under its dotted key. An inner table whose keys would need quotes stays one value."""
    for key, value in table.items():
        if isinstance(value, dict) and value and all(str(name).isidentifier() for name in value):
            for inner_key, inner_value in _flatten(value):
                yield f"{key}.{inner_key}", inner_value
        else:
            yield key, value


def _format_unmapped_flags(draft: JobDraft) -> Iterator[str]:
    """Yield a comment for each reason that flags were not mapped."""
    flags_by_outcome: dict[str, list[str]] = defaultdict(list)
    for flag, outcome in draft.flag_outcomes.items():
        if outcome != MAPPED:
            flags_by_outcome[outcome].append(flag)
    for outcome, flags in flags_by_outcome.items():
        yield replace_control_characters(f"# {', '.join(flags)}: {outcome}")
