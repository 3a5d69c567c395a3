"""A checkpoint resumes under another release of torch. `ci/oldest-torch` runs this between its two environments."""

import os
import subprocess
import sys

import pytest

from tests.jobs import column, write_job

pytestmark = pytest.mark.other_torch
JOBS = {
    "adamw": {"ema": {}, "parallel": {"engine": "megatron", "tp": 2}, "cluster": {"devices_per_node": 2}},
    # Its state is not pieces, and is stored in another way.
    "whole": {"optimizer": {"name": "adamw_optimi"}, "lora": {"rank": 2}, "parallel": {"engine": "deepspeed"}},
}


def output_of(python, *arguments):
    return subprocess.run([python, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("name", JOBS)
def test_a_run_goes_to_the_other_torch_and_comes_back(xb, name):
    other, version = os.environ["OTHER_TORCH_PYTHON"], ("-c", "import torch; print(torch.__version__)")
    assert output_of(other, *version) != output_of(sys.executable, *version)
    job = write_job(train={"steps": 9}, **JOBS[name])
    assert xb("train", job, "--output", "unbroken").status == 0

    assert xb("train", job, "--set", "train.steps=3").status == 0
    times = column("step_seconds")
    output_of(other, "-m", "xbackend", "train", job, "--set", "train.steps=6")
    assert column("step_seconds")[:3] == times, "it began again"
    times = column("step_seconds")
    assert xb("train", job).status == 0
    assert column("step_seconds")[:6] == times, "it began again"
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "unbroken"), rel=1e-4)
