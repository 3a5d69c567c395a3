"""The values that a shell offers. Where there is none, as for JOB, it offers file names."""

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
    from xbackend.hardware.table import hardware_table

    try:
        return list(hardware_table())
    except InputError:
        return []  # The command itself will say what is wrong with the table.


def assignments(incomplete: str) -> list[str]:
    """Offer what `--set` can go on with: first the tables, then one table's keys, then one key's values."""
    from xbackend.job.json_schema import job_schema

    schemas: dict[str, JsonSchema] = {}
    for table, table_schema in job_schema()["properties"].items():
        for key, schema in table_schema.get("properties", {}).items():
            schemas[f"{table}.{key}="] = schema

    if "=" in incomplete:
        start = incomplete.partition("=")[0] + "="
        return [start + value for value in _allowed_values(schemas.get(start, {}))]

    matching = [start for start in schemas if start.startswith(incomplete)]
    tables = dict.fromkeys(start.partition(".")[0] for start in matching)
    if len(tables) > 1:
        return [f"{table}." for table in tables]
    if len(matching) != 1:
        return matching

    # A shell puts a space after a lone offer. Given several, it stops where they part, which is after the "=".
    start = matching[0]
    values = _allowed_values(schemas[start]) or ["VALUE"]
    return [start] + [start + value for value in values]


def _allowed_values(schema: JsonSchema) -> list[str]:
    """Return the values that a key's schema lists. A key that takes any number or text has none."""
    if schema.get("type") == "boolean":
        return ["false", "true"]

    values = [str(value) for value in schema.get("enum", ())]
    if "const" in schema:
        values.append(str(schema["const"]))
    for alternative in schema.get("anyOf", ()):
        values += _allowed_values(alternative)
    return values
