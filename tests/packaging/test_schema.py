"""Under the real jsonschema library, the schema of `xb schema` accepts exactly the jobs that the loader accepts."""

import json
import tomllib
from typing import NamedTuple

import jsonschema
import pytest
import tomlkit

from tests.dialects.test_real_jobs import EXPECTED_FINDINGS, FOLDER
from xbackend.errors import InputError
from xbackend.job.examples import example_names, example_text
from xbackend.job.file import parse_job
from xbackend.job.json_schema import job_schema
from xbackend.job.problems import known_keys
from xbackend.job.schema import Job
from xbackend.job.toml_writing import dump_job

SCHEMA = job_schema()
VALIDATOR = jsonschema.validators.validator_for(SCHEMA)(SCHEMA)
#: The values that are tried for every key. No float is an integer, since JSON Schema cannot tell 2.0 from 2.
VALUES = [
    *(True, -2, -1, 0, 1, 3, 4, 8, 100, 70000, -0.5, 0.5, 1.5),
    *("", "auto", "word", "1", "a, b", "a,", " ", "a\0", "host:80", "::1", "64x48", "0x48", "bf16", "linear", "full"),
    *([], [0], [0, 1], [1, 0], [1, 1], [0.5, 0.9], [1, 2, 3, 4, 5], [""], ["a", "b"], ["64x48"], [[1]], [True]),
    *({}, {"a": "b"}, {"a": 1}, {"a": [1]}, {"a": {}}, {"path": "a"}, {"path": "a", "weight": 0}, {"weight": 1}),
    *(["a", {"path": "b", "repeats": 2}], ["a", {"path": "b", "weight": 2}], [{"path": "a", "weight": 3}]),
    [{"path": "a", "wieght": 3}],
]


class Acceptance(NamedTuple):
    """Whether the schema accepts a job, and whether the loader does."""

    schema: bool
    loader: bool


BOTH_ACCEPT = Acceptance(schema=True, loader=True)
BOTH_REFUSE = Acceptance(schema=False, loader=False)


def acceptance_of(job_text):
    schema_accepts = VALIDATOR.is_valid(tomllib.loads(job_text))
    try:
        parse_job(job_text, "job")
    except InputError:
        return Acceptance(schema=schema_accepts, loader=False)
    return Acceptance(schema=schema_accepts, loader=True)


def as_inline_toml(value):
    """Return `value` as TOML on one line. Only inside a mixed array does tomlkit write every table inline."""
    mixed_array = tomlkit.item([0, value])
    return mixed_array[1].as_string()


def test_the_command_prints_a_valid_schema(xb):
    printed = json.loads(xb("schema").out)
    jsonschema.Draft7Validator.check_schema(printed)
    assert printed == SCHEMA


@pytest.mark.parametrize("name", example_names())
def test_an_example_is_valid_and_so_is_its_resolved_job(name):
    text = example_text(name)
    resolved_text = dump_job(parse_job(text, name), complete=True)

    assert acceptance_of(text) == BOTH_ACCEPT
    assert acceptance_of(resolved_text) == BOTH_ACCEPT


@pytest.mark.skipif(not FOLDER.is_dir(), reason="REAL_JOBS names no folder")
@pytest.mark.parametrize("name", EXPECTED_FINDINGS)
def test_an_imported_job_is_valid(xb, name):
    listing = json.loads(xb("import", FOLDER / name, "--json").out)

    for number in range(1, len(listing["jobs"]) + 1):
        imported = xb("import", FOLDER / name, "--job", number)
        assert acceptance_of(imported.out) == BOTH_ACCEPT


def test_the_schema_and_the_loader_agree_on_every_value_of_every_key():
    """If this fails, the schema lacks a rule that one of the job's validators has: add it in job/json_schema.py."""
    keys = [key for key in known_keys(Job) if key.count(".") < 2]
    values = [as_inline_toml(value) for value in VALUES]

    acceptances = {}
    for key in keys:
        for value in values:
            line = f"{key} = {value}"
            acceptances[line] = acceptance_of(line)

    disagreements = [line for line, accepted in acceptances.items() if accepted.schema != accepted.loader]
    assert disagreements == []
    # The two would also agree if they refused everything.
    assert sum(accepted.schema for accepted in acceptances.values()) > 4 * len(keys)


@pytest.mark.parametrize(
    "text",
    [
        "[trian]",
        "steps = 3",
        "train.stpes = 3",
        "train = { steps = 3, epochs = 1 }",
        "schedule = { warmup_steps = 0, warmup_ratio = 0.1 }",
        "data = { sizes = '64x64', resolutions = 64 }",
        "env.RANK = 0",
        "env.XB_JOB_2 = 'a'",
        "env.XB_STATUS = 'a'",
        "env.'A B' = 'a'",
        'env.A = "\\u0000"',
    ],
)
def test_the_schema_and_the_loader_both_refuse_a_bad_job(text):
    assert acceptance_of(text) == BOTH_REFUSE


def test_keys_are_described_in_plain_text():
    tables = SCHEMA["properties"]
    keys = []
    for table in tables.values():
        keys += table.get("properties", {}).values()
    descriptions = [key["description"] for key in keys if "description" in key]

    assert len(descriptions) > 0.9 * len(keys)
    for markdown in ("`", "](", "|"):
        assert [text for text in descriptions if markdown in text] == []
    assert "Default: 512. " in tables["data"]["properties"]["seq_len"]["description"]
    assert "HCCL_SOCKET_IFNAME" in tables["backend"]["properties"]["interface"]["description"]
