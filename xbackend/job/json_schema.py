"""A JSON Schema of what a job file may say: the tables' types, and what the loader takes or refuses beyond them."""

from collections.abc import Callable
from typing import Any

import webencodings

from xbackend.job.descriptions import descriptions
from xbackend.job.limits import JOB_LIMITS
from xbackend.job.schema import CHOICES, LAUNCHER_VARIABLES, SCRIPT_VARIABLES, Job

Schema = dict[str, Any]

#: The draft that TOML editors know best. It is a name, and no validator fetches it.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_SIZE = {"pattern": "^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"}
_BUCKET = {"pattern": "^[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){1,2}$"}
_LISTED_WORDS = {"type": "string", "pattern": r"^\s*[^,\s\x00][^,\x00]*(,\s*[^,\s\x00][^,\x00]*)*$"}


def job_schema() -> Schema:
    """A test holds it to the loader, for every key."""
    typed = Job.model_json_schema()
    described = descriptions()
    schema = _for_toml(typed, typed["$defs"])
    for name, table in schema["properties"].items():
        for key, value in table.get("properties", {}).items():
            table["properties"][key] = _completed(f"{name}.{key}", value, described)
        schema["properties"][name] = _completed(name, table, described)
    return {"$schema": _DRAFT, "title": "An xbackend job", **schema}


def _for_toml(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Without references or null, and without what pydantic takes from names and docstrings."""
    if "$ref" in schema:
        return _for_toml(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    result = {word: value for word, value in schema.items() if word not in ("$defs", "title", "description")}
    if result.get("default") is None:
        result.pop("default", None)
    for word in ("items", "additionalProperties"):
        if isinstance(result.get(word), dict):
            result[word] = _for_toml(result[word], definitions)
    if "properties" in result:
        result["properties"] = {key: _for_toml(value, definitions) for key, value in result["properties"].items()}
    if members := [_for_toml(one, definitions) for one in result.pop("anyOf", ()) if one.get("type") != "null"]:
        result |= members[0] if len(members) == 1 else {"anyOf": members}
    return result


def _completed(key: str, schema: Schema, described: dict[str, str]) -> Schema:
    notes: Schema = {"description": described[key]} if key in described else {}
    if "default" in schema:
        notes["default"] = schema.pop("default")
    if key in JOB_LIMITS:
        schema = _at_most(JOB_LIMITS[key], schema)
    if key in _BEYOND_TYPES:
        schema = _BEYOND_TYPES[key](schema)
    if key in CHOICES:
        schema = schema | {"enum": [*schema["enum"], "auto"]} if "enum" in schema else _any(schema, {"const": "auto"})
    return notes | schema


def _at_most(limit: int, schema: Schema) -> Schema:
    """A list's limit is that of each entry."""
    if "items" in schema:
        return schema | {"items": _at_most(limit, schema["items"])}
    return schema | {"maximum": limit}


def _encodings(schema: Schema) -> Schema:
    """The loader takes a label in any letter case, which a pattern here has no flag for."""
    labels = sorted({spelling for label in webencodings.LABELS for spelling in (label, label.upper())})
    return schema | {"enum": [*labels, "Big5", "Shift_JIS", "Windows-1252"]}


def _any(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _one_or_many(array: Schema) -> Schema:
    return _any(array["items"], array)


def _also(rule: Schema) -> Callable[[Schema], Schema]:
    return lambda schema: schema | rule


def _not_both(*keys: str) -> Callable[[Schema], Schema]:
    return _also({"not": {"required": list(keys)}})


def _paths(array: Schema) -> Schema:
    """A path stands for the table that has only it. All of a list have a weight, or none has."""
    table, weighted = array["items"], {"type": "object", "required": ["weight"]}
    entry = _any(table["properties"]["path"], table)
    return _one_or_many(array | {"items": entry} | _any({"items": weighted}, {"items": {"not": weighted}}))


def _variables(table: Schema) -> Schema:
    reserved = _any({"enum": list(LAUNCHER_VARIABLES)}, {"pattern": f"^({'|'.join(SCRIPT_VARIABLES)})"})
    return table | {
        "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$", "not": reserved},
        "additionalProperties": {"type": ["string", "number", "boolean"], "pattern": r"^[^\x00]*$"},
    }


#: By table or key: what its validators and the loader add to its type.
_BEYOND_TYPES: dict[str, Callable[[Schema], Schema]] = {
    "data": _not_both("sizes", "resolutions"),
    "data.encoding": _encodings,
    "data.path": _paths,
    "data.split": _also({"allOf": [{"items": [{"exclusiveMinimum": 0}]}]}),
    "data.sizes": lambda array: _one_or_many(array | {"items": array["items"] | _BUCKET}),
    **dict.fromkeys(("data.resolutions", "data.aspect_ratios", "data.frames"), _one_or_many),
    **dict.fromkeys(("sample.prompts", "sample.images"), _one_or_many),
    "sample.size": _also(_SIZE),
    "train": _not_both("steps", "epochs"),
    "schedule": _not_both("warmup_steps", "warmup_ratio"),
    "lora.targets": lambda array: _any(_LISTED_WORDS, array),
    "cluster.master_addr": _also({"not": {"pattern": "^[^:]*:[^:]*$"}}),
    "backend.visible_devices": _also({"uniqueItems": True}),
    "env": _variables,
}
