"""Rendered scripts and plans keep the settings that a run began with, as `xb train` does."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.checkpoint.released import copy_fixture
from tests.commands import load_job
from tests.dialects.scripts import PIPE
from tests.launch.scripts import render
from xbackend.job.file import open_job
from xbackend.rundir.inherited import with_inherited_settings


def job_in_script(xb, *options):
    """Render a script, and return the job file as the script's workers open it."""
    script = render(xb, *options, "--platform", "cuda")
    here_document = re.search(r"<<'END_OF_JOB'.*?\n(.*?)\nEND_OF_JOB", script, re.DOTALL)
    os.environ["XB_JOB"] = here_document[1]
    for assignment in re.findall(r"^export (XB_JOB_\w+=.*)", script, re.MULTILINE):
        name, value = shlex.split(assignment)[0].split("=")
        os.environ[name] = value
    return open_job("env:XB_JOB", ["output.dir=run"])


@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "torchrun-elastic"])
def test_a_script_of_an_imported_job_keeps_what_its_run_had_and_hands_it_on(xb, launcher):
    copy_fixture("v1-released-diffusion")
    Path("run.toml").write_text(PIPE.replace("'flux'", "'wan'").replace("diffusers_path", "ckpt_path"))
    Path("dataset.toml").write_text("resolutions = [64]\n[[directory]]\npath = 'clips'\n")
    _, expected = with_inherited_settings(load_job("run.toml", ["output.dir=run"]))

    opened = job_in_script(xb, "run.toml", "--output", "run", "--launcher", launcher)
    file, inherited = with_inherited_settings(opened)
    job = file.job
    assert job.data.subfolders is True
    assert job.prepare.vae_tiling is True
    assert job.diffusion.posterior == "sample"
    assert inherited.defaults == expected.defaults
    is_batch_pinned = opened.job.train.global_batch_size is not None
    assert is_batch_pinned == (launcher == "torchrun-elastic")
    assert xb("import", "run.sh").status == 0


def test_a_plan_keeps_the_batch_of_the_run(xb):
    copy_fixture("v1-released-full")
    manifest_path = next(Path("run/checkpoints").glob("*/checkpoint.json"))
    manifest = json.loads(manifest_path.read_text())
    batch = manifest["job"]["train"]["global_batch_size"]
    options = ("--set", "output.dir=run", "--set", "train.micro_batch_size=1", "--devices", 1)
    planned = xb("plan", "job.toml", "--hardware", "h100-80gb", "--json", *options)
    assert batch > 1
    candidates = json.loads(planned.out)["candidates"]
    assert {candidate["global_batch_size"] for candidate in candidates} == {batch}
