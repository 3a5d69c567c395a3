"""A checkpoint resumes under another release of torch. `ci/oldest-torch` runs this between its two environments."""

import os
import subprocess
import sys

import pytest

from tests.jobs import column, write_job

pytestmark = pytest.mark.other_torch

JOBS = {
    "adamw": {"ema": {}, "parallel": {"engine": "megatron", "tp": 2}, "cluster": {"devices_per_node": 2}},
    # This optimizer's state is not sharded, and a checkpoint stores it in another way than AdamW's.
    "unsharded": {"optimizer": {"name": "adamw_optimi"}, "lora": {"rank": 2}, "parallel": {"engine": "deepspeed"}},
}


def run_python(python, *arguments):
    """Run the interpreter `python`, which must succeed, and return its standard output."""
    return subprocess.check_output([python, *arguments], text=True)


def torch_version(python):
    return run_python(python, "-c", "import torch; print(torch.__version__)")


@pytest.mark.parametrize("name", JOBS)
def test_a_run_goes_to_the_other_torch_and_comes_back(xb, name):
    other_python = os.environ["OTHER_TORCH_PYTHON"]
    assert torch_version(other_python) != torch_version(sys.executable)

    job = write_job(train={"steps": 9}, **JOBS[name])
    assert xb("train", job, "--output", "unbroken").status == 0
    assert xb("train", job, "--set", "train.steps=3").status == 0

    # A run that started over would log other timings for the updates that it had already made.
    timings = column("step_seconds")
    run_python(other_python, "-m", "xbackend", "train", job, "--set", "train.steps=6")
    assert column("step_seconds")[:3] == timings, "the run started over under the other torch"

    timings = column("step_seconds")
    assert xb("train", job).status == 0
    assert column("step_seconds")[:6] == timings, "the run started over under this torch"

    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "unbroken"), rel=1e-4)
