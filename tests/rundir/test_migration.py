"""The defaults with which a checkpoint of format 1 resumes."""

import json
from pathlib import Path

import pytest

from tests.checkpoint.released import copy_fixture
from tests.commands import load_job
from xbackend.rundir.inherited import with_inherited_settings


@pytest.mark.parametrize(
    ("stored_options", "overrides", "expected"),
    [
        ({}, [], True),
        ({}, ["optimizer.options.relative_step=false"], False),
        ({"relative_step": False}, ["optimizer.options.relative_step=false"], False),
        ({"relative_step": False}, [], None),
    ],
)
def test_adafactors_old_default_never_overrules_a_stated_value(xb, stored_options, overrides, expected):
    copy_fixture("v1-released-full")
    for manifest_path in Path("run/checkpoints").glob("*/checkpoint.json"):
        manifest = json.loads(manifest_path.read_text())
        manifest["job"]["optimizer"].update(name="adafactor", options=stored_options)
        manifest.pop("checksum", None)
        manifest_path.write_text(json.dumps(manifest))

    file, _ = with_inherited_settings(load_job("job.toml", ["output.dir=run", "optimizer.name=adafactor", *overrides]))
    assert file.job.optimizer.options.get("relative_step") is expected
