"""Write a job, or a single value, as TOML."""

import tomlkit

from xbackend.job.schema import Job

#: The presence of one of these tables enables a feature, so it is written even when it is empty.
_FEATURE_TABLES = ("lora", "ema", "export")


def dump_job(job: Job, *, complete: bool = False) -> str:
    """Serialize the job as TOML that loads as the same job. Unset keys are written only with `complete`."""
    tables = job.model_dump(exclude_unset=not complete, exclude_none=True)

    # The schema normalizes `path = "a"` to `path = [{ path = "a" }]`. Write the short form again.
    paths = tables.get("data", {}).get("path", [])
    if len(paths) == 1 and list(paths[0]) == ["path"]:
        tables["data"]["path"] = paths[0]["path"]

    document = tomlkit.document()
    for name, values in tables.items():
        written = {key: to_inline_toml(value) for key, value in values.items() if value != {}}
        if written or name in _FEATURE_TABLES:
            document[name] = written
    return tomlkit.dumps(document)


def to_inline_toml(value: object) -> object:
    """Return the value in a form that tomlkit writes on one line. TOML has no null, so a table's None is left out."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: to_inline_toml(item) for key, item in value.items() if item is not None})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(to_inline_toml(item) for item in value)
        return array
    return value
