"""Rendered scripts and plans go on with what a run began with, as `xb train` does."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.checkpoint.test_released import copy_fixture
from tests.commands import load_job
from tests.dialects.scripts import PIPE
from tests.launch.scripts import render
from xbackend.job.file import open_job
from xbackend.rundir.carried import with_carried_settings


def job_in_script(xb, *options):
    """The job as the workers of a rendered script open it."""
    script = render(xb, *options, "--platform", "cuda")
    os.environ["XB_JOB"] = re.search(r"<<'END_OF_JOB'.*?\n(.*?)\nEND_OF_JOB", script, re.DOTALL)[1]
    for assignment in re.findall(r"^export (XB_JOB_\w+=.*)", script, re.MULTILINE):
        name, value = shlex.split(assignment)[0].split("=")
        os.environ[name] = value
    return open_job("env:XB_JOB", ["output.dir=run"])


@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "torchrun-elastic"])
def test_a_script_of_an_imported_job_keeps_what_its_run_had_and_hands_it_on(xb, launcher):
    copy_fixture("v1-released-diffusion")
    Path("run.toml").write_text(PIPE.replace("'flux'", "'wan'").replace("diffusers_path", "ckpt_path"))
    Path("dataset.toml").write_text("resolutions = [64]\n[[directory]]\npath = 'clips'\n")
    _, expected = with_carried_settings(load_job("run.toml", ["output.dir=run"]))

    opened = job_in_script(xb, "run.toml", "--output", "run", "--launcher", launcher)
    file, carried = with_carried_settings(opened)
    job = file.job
    assert (job.data.subfolders, job.prepare.vae_tiling, job.diffusion.posterior) == (True, True, "sample")
    assert carried.defaults == expected.defaults
    assert (opened.job.train.global_batch_size is None) == (launcher != "torchrun-elastic")
    assert xb("import", "run.sh").status == 0


def test_a_plan_keeps_the_batch_of_the_run(xb):
    copy_fixture("v1-released-full")
    manifest = json.loads(next(Path("run/checkpoints").glob("*/checkpoint.json")).read_text())
    batch = manifest["job"]["train"]["global_batch_size"]
    options = ("--set", "output.dir=run", "--set", "train.micro_batch_size=1", "--devices", 1)
    planned = xb("plan", "job.toml", "--hardware", "h100-80gb", "--json", *options)
    assert batch > 1
    assert {candidate["global_batch_size"] for candidate in json.loads(planned.out)["candidates"]} == {batch}
