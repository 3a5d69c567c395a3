"""A job's value for a search path, such as PYTHONPATH, goes before the inherited entries and never replaces them."""

import os

import pytest

from tests.jobs import write_job
from xbackend.job.file import open_job
from xbackend.launch.environment import apply_environment, apply_job_variables
from xbackend.spec.backend import Request
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


@pytest.mark.parametrize(
    ("script_job", "exported", "override", "expected"),
    [
        ("", "/site", "env.PYTHONPATH=/new", "/new:/site"),
        ('env.PYTHONPATH = "/old"', "/old:/site", "env.PYTHONPATH=/new", "/new:/site"),
        ('env.PYTHONPATH = "/old"', "/old", "env.PYTHONPATH=/new", "/new"),
        ('env.PYTHONPATH = "/old"', "/old:/site", "env={}", "/site"),
    ],
)
def test_set_under_a_rendered_script_keeps_the_inherited_entries(script_job, exported, override, expected):
    os.environ.update(XB_JOB=script_job, PYTHONPATH=exported)
    file = open_job("env:XB_JOB", [override])

    apply_job_variables(file)
    apply_environment(backend_spec("cpu"), Request(Intents(), file.job.env), Request(Intents(), file.script_job.env))

    assert os.environ["PYTHONPATH"] == expected


def test_check_keeps_the_inherited_entries(xb, monkeypatch):
    inherited = os.environ["PATH"]
    seen = []
    monkeypatch.setattr("xbackend.launch.check._check_model_files", lambda *_: seen.append(os.environ["PATH"]))

    xb("check", write_job(), "--set", "env.PATH=/new")

    assert seen == [f"/new:{inherited}"]
