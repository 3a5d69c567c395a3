"""Shell completion callbacks for the options of `xb`. An argument without one, such as JOB, completes file names."""

from typing import Any

from xbackend.errors import InputError
from xbackend.spec.registry import PADDLE, platform_names

JsonSchema = dict[str, Any]


def platforms() -> list[str]:
    return [*platform_names(), PADDLE]


def launchers() -> list[str]:
    from xbackend.launch.templates import launcher_names, open_templates

    return launcher_names(open_templates(None))


def hardware_names() -> list[str]:
    from xbackend.hardware.table import load_hardware_table

    try:
        return list(load_hardware_table())
    except InputError:
        return []  # The command itself will say what is wrong with the table.


def assignments(incomplete: str) -> list[str]:
    """Return the completions of a partly typed `--set` argument: table names, then keys, then values.

    For example, "" offers "model.", "train." and so on, "train." offers "train.steps=" and the other keys, and
    "train.precision=" offers "train.precision=bf16" and the other values.
    """
    from xbackend.job.json_schema import job_schema

    schemas: dict[str, JsonSchema] = {}
    for table, table_schema in job_schema()["properties"].items():
        for key, schema in table_schema.get("properties", {}).items():
            schemas[f"{table}.{key}="] = schema

    if "=" in incomplete:
        prefix = incomplete.partition("=")[0] + "="
        return [prefix + value for value in _list_allowed_values(schemas.get(prefix, {}))]

    matching = [prefix for prefix in schemas if prefix.startswith(incomplete)]
    tables = dict.fromkeys(prefix.partition(".")[0] for prefix in matching)
    if len(tables) > 1:
        return [f"{table}." for table in tables]
    if len(matching) != 1:
        return matching

    # A shell appends a space to a single completion. With several, it stops at their common prefix, after the "=".
    prefix = matching[0]
    values = _list_allowed_values(schemas[prefix]) or ["VALUE"]
    return [prefix] + [prefix + value for value in values]


def _list_allowed_values(schema: JsonSchema) -> list[str]:
    """Return the values that a key's schema lists. A key that takes any number or text has none."""
    if schema.get("type") == "boolean":
        return ["false", "true"]

    values = [str(value) for value in schema.get("enum", ())]
    if "const" in schema:
        values.append(str(schema["const"]))
    for alternative in schema.get("anyOf", ()):
        values += _list_allowed_values(alternative)
    return values
