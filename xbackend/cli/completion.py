"""The values that a shell offers. Where there is none, as for JOB, it offers file names."""

from typing import Any

from xbackend.errors import InputError
from xbackend.spec.registry import PADDLE, platform_names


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
    """For `--set`: the tables, then one table's keys, then one key's values."""
    from xbackend.job.json_schema import job_schema

    keys = {
        f"{name}.{key}=": schema
        for name, table in job_schema()["properties"].items()
        for key, schema in table.get("properties", {}).items()
    }
    if "=" in incomplete:
        key = incomplete[: incomplete.index("=") + 1]
        return [key + value for value in _values(keys.get(key, {}))]
    matching = [key for key in keys if key.startswith(incomplete)]
    if len(tables := dict.fromkeys(key.partition(".")[0] for key in matching)) > 1:
        return [f"{name}." for name in tables]
    if len(matching) != 1:
        return matching
    # A shell puts a space after a lone offer. Given several, it stops where they part, which is after the "=".
    (key,) = matching
    return [key, *(key + value for value in _values(keys[key]) or ["VALUE"])]


def _values(schema: dict[str, Any]) -> list[str]:
    if schema.get("type") == "boolean":
        return ["false", "true"]
    named = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return [*map(str, named), *(value for member in schema.get("anyOf", ()) for value in _values(member))]
