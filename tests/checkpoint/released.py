"""The run folders in fixtures/, which released versions wrote."""

import json
import shutil
from pathlib import Path

import pytest

from tests.jobs import column

FIXTURES = Path(__file__).parent / "fixtures"


def copy_fixture(name):
    """Copy a released run, with its job and its inputs, into the working folder."""
    shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)


def assert_continued():
    """Assert that ./run has the metrics in ./continued.json, with which the release itself went on from that run."""
    expected = json.loads(Path("continued.json").read_text())
    for metric, values in expected.items():
        assert column(metric) == pytest.approx(values, rel=1e-4)
