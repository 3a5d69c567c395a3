"""A JSON Schema of what a job file may say: the tables' types, and what the loader takes or refuses beyond them."""

import re
from collections.abc import Callable
from typing import TypeAlias

import webencodings
from pydantic.fields import FieldInfo

from xbackend.files.documents import DocumentTable
from xbackend.job.limits import JOB_LIMITS
from xbackend.job.problems import table_class
from xbackend.job.schema import LAUNCHER_VARIABLES, PLANNABLE_KEYS, SCRIPT_VARIABLES, Job
from xbackend.spec.registry import backend_specs
from xbackend.spec.table import IF_ABSENT, default_in_words

Schema: TypeAlias = DocumentTable
#: A function that adds to the schema of a key's type what the loader takes or refuses beyond that type.
Refinement: TypeAlias = Callable[[Schema], Schema]

#: The draft that TOML editors know best. This is a name, and no validator fetches it.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_SIZE = {"pattern": "^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"}
_BUCKET = {"pattern": "^[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){1,2}$"}
_WORDS_WITH_COMMAS = {"type": "string", "pattern": r"^\s*[^,\s\x00][^,\x00]*(,\s*[^,\s\x00][^,\x00]*)*$"}
#: What pydantic writes for Python's sake. Descriptions are added again, as plain text.
_DROPPED_KEYWORDS = ("$defs", "title", "description", IF_ABSENT)
_MARKDOWN_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\([^)]*\)")


def job_schema() -> Schema:
    """Return the JSON Schema of a job file. A test holds it to the loader, for every key."""
    from_pydantic = Job.model_json_schema()
    schema = _for_toml(from_pydantic, from_pydantic["$defs"])

    tables = schema["properties"]
    for table_name, table_field in Job.model_fields.items():
        table = table_class(table_field)
        if table is not None:
            keys = tables[table_name]["properties"]
            for name, field in table.model_fields.items():
                keys[name] = _completed(f"{table_name}.{name}", keys[name], field)
        tables[table_name] = _completed(table_name, tables[table_name], table_field)
    return {"$schema": _DRAFT, "title": "An xbackend job", **schema}


def _for_toml(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Return pydantic's schema with its references written out, and without null, which TOML does not have."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _for_toml(definitions[name], definitions)

    result = {keyword: value for keyword, value in schema.items() if keyword not in _DROPPED_KEYWORDS}
    if result.get("default") is None:
        result.pop("default", None)

    for keyword in ("items", "additionalProperties"):
        if isinstance(result.get(keyword), dict):
            result[keyword] = _for_toml(result[keyword], definitions)
    if "properties" in result:
        result["properties"] = {key: _for_toml(value, definitions) for key, value in result["properties"].items()}

    members = []
    for member in result.pop("anyOf", ()):
        if member.get("type") != "null":
            members.append(_for_toml(member, definitions))
    if len(members) == 1:
        result |= members[0]
    elif members:
        result["anyOf"] = members
    return result


def _completed(key: str, schema: Schema, field: FieldInfo) -> Schema:
    """Add to the schema of a dotted key its description, its limit, and what the loader does beyond its type."""
    annotations = {"description": _description(key, field)}
    if "default" in schema:
        annotations["default"] = schema.pop("default")

    if key in JOB_LIMITS:
        schema = _at_most(JOB_LIMITS[key], schema)
    if key in _BEYOND_TYPES:
        schema = _BEYOND_TYPES[key](schema)
    if key in PLANNABLE_KEYS:
        schema = _or_auto(schema)
    return annotations | schema


def _description(key: str, field: FieldInfo) -> str:
    """Return a key's default and description as plain text, which is all that editors show."""
    sentences = []
    default = default_in_words(field)
    if default:
        sentences.append(f"Default: {default}.")
    sentences.append(field.description or "")
    if key.startswith("backend."):
        sentences += _variables_of_intent(key.removeprefix("backend."))

    markdown = " ".join(sentences)
    return _MARKDOWN_LINK.sub(r"\g<text>", markdown).replace("`", "")


def _variables_of_intent(intent: str) -> list[str]:
    """Return a sentence for each platform's variable that holds this key of `[backend]`."""
    sentences = []
    for platform in backend_specs():
        for name, variable in platform.variables.items():
            if variable.key == intent:
                sentences.append(f"On {platform.name}, this is {name}.")
    return sentences


def _at_most(limit: int, schema: Schema) -> Schema:
    """Bound a number, or each entry of a list."""
    if "items" in schema:
        return schema | {"items": _at_most(limit, schema["items"])}
    return schema | {"maximum": limit}


def _or_auto(schema: Schema) -> Schema:
    if "enum" in schema:
        return schema | {"enum": [*schema["enum"], "auto"]}
    return _any_of(schema, {"const": "auto"})


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _adding(rule: Schema) -> Refinement:
    """Return the refinement that adds `rule` to a schema."""
    return lambda schema: schema | rule


def _not_both(*keys: str) -> Refinement:
    """Return the refinement that forbids a table to have all of `keys`."""
    return _adding({"not": {"required": list(keys)}})


def _one_or_many(array: Schema) -> Schema:
    """Allow a single entry in place of a list."""
    return _any_of(array["items"], array)


def _one_or_many_buckets(array: Schema) -> Schema:
    return _one_or_many(array | {"items": array["items"] | _BUCKET})


def _words_or_list(array: Schema) -> Schema:
    return _any_of(_WORDS_WITH_COMMAS, array)


def _known_encodings(schema: Schema) -> Schema:
    """List the usual spellings. The loader takes a label in any letter case, which a pattern here has no flag for."""
    upper_case_labels = [label.upper() for label in webencodings.LABELS]
    labels = sorted({*webencodings.LABELS, *upper_case_labels})
    return schema | {"enum": [*labels, "Big5", "Shift_JIS", "Windows-1252"]}


def _paths(array: Schema) -> Schema:
    """Allow a bare path in place of its table, and require that all entries have a weight or none has."""
    table = array["items"]
    entry = _any_of(table["properties"]["path"], table)
    weighted = {"type": "object", "required": ["weight"]}
    all_or_none_weighted = _any_of({"items": weighted}, {"items": {"not": weighted}})
    return _one_or_many(array | {"items": entry} | all_or_none_weighted)


def _variables(table: Schema) -> Schema:
    """Allow unquoted values in `[env]`, and refuse the names that launchers and scripts keep for themselves."""
    script_prefixes = "|".join(SCRIPT_VARIABLES)
    reserved = _any_of({"enum": list(LAUNCHER_VARIABLES)}, {"pattern": f"^({script_prefixes})"})
    return table | {
        "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$", "not": reserved},
        "additionalProperties": {"type": ["string", "number", "boolean"], "pattern": r"^[^\x00]*$"},
    }


#: What the validators and the loader add to the type of a table or a dotted key.
_BEYOND_TYPES: dict[str, Refinement] = {
    "data": _not_both("sizes", "resolutions"),
    "data.encoding": _known_encodings,
    "data.path": _paths,
    "data.split": _adding({"allOf": [{"items": [{"exclusiveMinimum": 0}]}]}),  # The first share is above 0.
    "data.sizes": _one_or_many_buckets,
    "data.resolutions": _one_or_many,
    "data.aspect_ratios": _one_or_many,
    "data.frames": _one_or_many,
    "sample.prompts": _one_or_many,
    "sample.images": _one_or_many,
    "sample.size": _adding(_SIZE),
    "train": _not_both("steps", "epochs"),
    "schedule": _not_both("warmup_steps", "warmup_ratio"),
    "lora.targets": _words_or_list,
    "cluster.master_addr": _adding({"not": {"pattern": "^[^:]*:[^:]*$"}}),  # The address has no port.
    "backend.visible_devices": _adding({"uniqueItems": True}),
    "env": _variables,
}
