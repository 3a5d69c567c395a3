import json

import pytest


@pytest.fixture
def plan(xb):
    """`xb plan --json`. What has an `=` and no dashes is a `--set`."""

    def run(job, *arguments):
        words = [word for text in map(str, arguments) for word in (("--set", text) if "=" in text else (text,))]
        result = xb("plan", job, "--json", *words)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run
