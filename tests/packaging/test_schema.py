"""`xb schema`, under the real jsonschema library, takes what the loader takes and nothing else."""

import json
import tomllib

import jsonschema
import pytest
import tomlkit

from tests.dialects.test_real_jobs import FOLDER, TRAPS
from xbackend.errors import InputError
from xbackend.job.file import dump_job, example_names, example_text, parse_job
from xbackend.job.json_schema import job_schema
from xbackend.job.problems import known_keys
from xbackend.job.schema import Job

SCHEMA = job_schema()
VALIDATOR = jsonschema.validators.validator_for(SCHEMA)(SCHEMA)
#: No float is whole, since JSON Schema cannot tell 2.0 from 2.
VALUES = [
    *(True, -2, -1, 0, 1, 3, 4, 8, 100, 70000, -0.5, 0.5, 1.5),
    *("", "auto", "word", "1", "a, b", "a,", " ", "a\0", "host:80", "::1", "64x48", "0x48", "bf16", "linear", "full"),
    *([], [0], [0, 1], [1, 0], [1, 1], [0.5, 0.9], [1, 2, 3, 4, 5], [""], ["a", "b"], ["64x48"], [[1]], [True]),
    *({}, {"a": "b"}, {"a": 1}, {"a": [1]}, {"a": {}}, {"path": "a"}, {"path": "a", "weight": 0}, {"weight": 1}),
    *(["a", {"path": "b", "repeats": 2}], ["a", {"path": "b", "weight": 2}], [{"path": "a", "weight": 3}]),
    [{"path": "a", "wieght": 3}],
]


def verdicts(text):
    """The schema's, and the loader's."""
    try:
        loads = parse_job(text, "job") is not None
    except InputError:
        loads = False
    return VALIDATOR.is_valid(tomllib.loads(text)), loads


def test_the_command_prints_a_valid_schema(xb):
    printed = json.loads(xb("schema").out)
    jsonschema.Draft7Validator.check_schema(printed)
    assert printed == SCHEMA


@pytest.mark.parametrize("name", example_names())
def test_an_example_is_valid_and_so_is_its_resolved_job(name):
    text = example_text(name)
    assert verdicts(text) == verdicts(dump_job(parse_job(text, name), complete=True)) == (True, True)


@pytest.mark.skipif(not FOLDER.is_dir(), reason="REAL_JOBS names no folder")
@pytest.mark.parametrize("name", TRAPS)
def test_an_imported_job_is_valid(xb, name):
    for number in range(len(json.loads(xb("import", FOLDER / name, "--json").out)["jobs"])):
        assert verdicts(xb("import", FOLDER / name, "--job", number + 1).out) == (True, True)


def test_both_judge_alike_every_value_of_every_key():
    """Where this fails, a validator is missing from `_BEYOND_TYPES`."""
    keys = [key for key in known_keys(Job) if key.count(".") < 2]
    written = [tomlkit.item([0, value])[1].as_string() for value in VALUES]
    judged = {line: verdicts(line) for line in (f"{key} = {value}" for key in keys for value in written)}
    assert [line for line, (valid, loads) in judged.items() if valid != loads] == []
    assert sum(valid for valid, _ in judged.values()) > 4 * len(keys)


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
def test_both_refuse(text):
    assert verdicts(text) == (False, False)


def test_keys_are_described_in_plain_text_from_the_docs():
    tables = SCHEMA["properties"]
    keys = [key for table in tables.values() for key in table.get("properties", {}).values()]
    described = [key["description"] for key in keys if "description" in key]
    assert len(described) > 0.9 * len(keys)
    assert not any(mark in text for text in described for mark in ("`", "](", "|"))
    assert "Default: 512. " in tables["data"]["properties"]["seq_len"]["description"]
    assert "HCCL_SOCKET_IFNAME" in tables["backend"]["properties"]["interface"]["description"]
