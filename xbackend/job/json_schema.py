"""Generate the JSON Schema of a job file, which `xb schema` prints for editors and validators.

The starting point is pydantic's schema of `Job`. It describes only the types, so this module adds the rules that the
loader applies besides: numeric limits, mutually exclusive keys, and shorthands such as a single value for a list.
"""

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
from xbackend.spec.table import IF_ABSENT, describe_default

Schema: TypeAlias = DocumentTable
#: A function that takes the schema of a key's type, and returns it with one of the loader's extra rules added.
Refinement: TypeAlias = Callable[[Schema], Schema]

#: The draft that TOML editors know best. This is a name, and no validator fetches it.
_DRAFT = "http://json-schema.org/draft-07/schema#"
#: Matches WIDTHxHEIGHT, such as "1360x768".
_SIZE = {"pattern": "^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"}
#: Matches WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES, such as "1360x768x81".
_BUCKET = {"pattern": "^[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){1,2}$"}
#: Matches a comma-separated list in one string, such as "q_proj, v_proj".
_WORDS_WITH_COMMAS = {"type": "string", "pattern": r"^\s*[^,\s\x00][^,\x00]*(,\s*[^,\s\x00][^,\x00]*)*$"}
#: Keywords that are removed from pydantic's output. Descriptions are added back later, as plain text.
_DROPPED_KEYWORDS = ("$defs", "title", "description", IF_ABSENT)
_MARKDOWN_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\([^)]*\)")


def job_schema() -> Schema:
    """Return the JSON Schema of a job file. A test checks, for every key, that it agrees with the loader."""
    from_pydantic = Job.model_json_schema()
    schema = _convert_for_toml(from_pydantic, from_pydantic["$defs"])

    tables = schema["properties"]
    for table_name, table_field in Job.model_fields.items():
        table = table_class(table_field)
        if table is not None:
            keys = tables[table_name]["properties"]
            for name, field in table.model_fields.items():
                keys[name] = _complete_schema(f"{table_name}.{name}", keys[name], field)
        tables[table_name] = _complete_schema(table_name, tables[table_name], table_field)
    return {"$schema": _DRAFT, "title": "An xbackend job", **schema}


def _convert_for_toml(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Return a copy of pydantic's schema with each `$ref` inlined, and with null removed, since TOML has no null."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _convert_for_toml(definitions[name], definitions)

    result = {keyword: value for keyword, value in schema.items() if keyword not in _DROPPED_KEYWORDS}
    if result.get("default") is None:
        result.pop("default", None)

    for keyword in ("items", "additionalProperties"):
        if isinstance(result.get(keyword), dict):
            result[keyword] = _convert_for_toml(result[keyword], definitions)
    if "properties" in result:
        result["properties"] = {
            key: _convert_for_toml(value, definitions) for key, value in result["properties"].items()
        }

    members = []
    for member in result.pop("anyOf", ()):
        if member.get("type") != "null":
            members.append(_convert_for_toml(member, definitions))
    if len(members) == 1:
        result |= members[0]
    elif members:
        result["anyOf"] = members
    return result


def _complete_schema(key: str, schema: Schema, field: FieldInfo) -> Schema:
    """Return the schema of one table or dotted key with its description, limit, extra rules and "auto" value added."""
    annotations = {"description": _description(key, field)}
    if "default" in schema:
        annotations["default"] = schema.pop("default")

    if key in JOB_LIMITS:
        schema = _add_maximum(JOB_LIMITS[key], schema)
    if key in _EXTRA_RULES:
        schema = _EXTRA_RULES[key](schema)
    if key in PLANNABLE_KEYS:
        schema = _allow_auto(schema)
    return annotations | schema


def _description(key: str, field: FieldInfo) -> str:
    """Return a key's default and description as plain text, which is all that editors show."""
    sentences = []
    default = describe_default(field)
    if default:
        sentences.append(f"Default: {default}.")
    sentences.append(field.description or "")
    if key.startswith("backend."):
        sentences += _describe_platform_variables(key.removeprefix("backend."))

    markdown = " ".join(sentences)
    return _MARKDOWN_LINK.sub(r"\g<text>", markdown).replace("`", "")


def _describe_platform_variables(intent: str) -> list[str]:
    """Return sentences such as "On cuda, this is NCCL_DEBUG." for the key of `[backend]` that `intent` names."""
    sentences = []
    for platform in backend_specs():
        for name, variable in platform.variables.items():
            if variable.key == intent:
                sentences.append(f"On {platform.name}, this is {name}.")
    return sentences


def _add_maximum(limit: int, schema: Schema) -> Schema:
    """Bound a number, or each entry of a list."""
    if "items" in schema:
        return schema | {"items": _add_maximum(limit, schema["items"])}
    return schema | {"maximum": limit}


def _allow_auto(schema: Schema) -> Schema:
    """Allow the string "auto" as well, which leaves the value to the planner."""
    if "enum" in schema:
        return schema | {"enum": [*schema["enum"], "auto"]}
    return _any_of(schema, {"const": "auto"})


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _add_rule(rule: Schema) -> Refinement:
    """Return the refinement that adds `rule` to a schema."""
    return lambda schema: schema | rule


def _forbid_together(*keys: str) -> Refinement:
    """Return the refinement that forbids a table to have all of `keys`."""
    return _add_rule({"not": {"required": list(keys)}})


def _allow_single_item(array: Schema) -> Schema:
    """Allow a single entry in place of a list."""
    return _any_of(array["items"], array)


def _refine_sizes(array: Schema) -> Schema:
    return _allow_single_item(array | {"items": array["items"] | _BUCKET})


def _allow_comma_separated(array: Schema) -> Schema:
    return _any_of(_WORDS_WITH_COMMAS, array)


def _restrict_to_known_encodings(schema: Schema) -> Schema:
    """List the usual spellings. The loader takes a label in any letter case, which a pattern here has no flag for."""
    upper_case_labels = [label.upper() for label in webencodings.LABELS]
    labels = sorted({*webencodings.LABELS, *upper_case_labels})
    return schema | {"enum": [*labels, "Big5", "Shift_JIS", "Windows-1252"]}


def _refine_data_path(array: Schema) -> Schema:
    """Allow a bare path in place of its table, and require that all entries have a weight or none has."""
    table = array["items"]
    entry = _any_of(table["properties"]["path"], table)
    weighted = {"type": "object", "required": ["weight"]}
    all_or_none_weighted = _any_of({"items": weighted}, {"items": {"not": weighted}})
    return _allow_single_item(array | {"items": entry} | all_or_none_weighted)


def _refine_env_table(table: Schema) -> Schema:
    """Allow unquoted values in `[env]`, and refuse the names that launchers and scripts keep for themselves."""
    script_prefixes = "|".join(SCRIPT_VARIABLES)
    reserved = _any_of({"enum": list(LAUNCHER_VARIABLES)}, {"pattern": f"^({script_prefixes})"})
    return table | {
        "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$", "not": reserved},
        "additionalProperties": {"type": ["string", "number", "boolean"], "pattern": r"^[^\x00]*$"},
    }


#: The loader's extra rules, by the name of the table or dotted key that they apply to.
_EXTRA_RULES: dict[str, Refinement] = {
    "model.added_tokens": lambda array: _allow_single_item(array | {"uniqueItems": True}),
    "model.freeze": _allow_single_item,
    "data": _forbid_together("sizes", "resolutions"),
    "data.encoding": _restrict_to_known_encodings,
    "data.path": _refine_data_path,
    "data.split": _add_rule({"allOf": [{"items": [{"exclusiveMinimum": 0}]}]}),  # The first share is above 0.
    "data.sizes": _refine_sizes,
    "data.resolutions": _allow_single_item,
    "data.aspect_ratios": _allow_single_item,
    "data.frames": _allow_single_item,
    "sample.prompts": _allow_single_item,
    "sample.images": _allow_single_item,
    "sample.size": _add_rule(_SIZE),
    "train": _forbid_together("steps", "epochs"),
    "schedule": _forbid_together("warmup_steps", "warmup_ratio"),
    "lora.targets": _allow_comma_separated,
    "lora.train_modules": _allow_comma_separated,
    "cluster.master_addr": _add_rule({"not": {"pattern": "^[^:]*:[^:]*$"}}),  # The address has no port.
    "backend.visible_devices": _add_rule({"uniqueItems": True}),
    "env": _refine_env_table,
}
