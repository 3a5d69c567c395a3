"""Fixtures that run `xb plan --json`."""

import json

import pytest

from tests.planner.jobs import as_set_flags


@pytest.fixture
def plan(xb):
    """Return a function that plans a job and gives the parsed JSON. An argument such as `key=value` is a `--set`."""

    def run_plan(job, *arguments):
        result = xb("plan", job, "--json", *as_set_flags(*arguments))
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run_plan


@pytest.fixture
def first_layout(plan):
    """Return a function like `plan` that gives only the first layout of the ranking."""

    def run_plan(job, *arguments):
        return plan(job, *arguments)["candidates"][0]

    return run_plan
