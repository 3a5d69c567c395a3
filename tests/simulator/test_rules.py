"""The simulator keeps its rules. A process has one device type for life, so the tests in rules/ run in their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.build import Unavailable, build

RULES = Path(__file__).with_name("rules")


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_every_rule_holds(simulated, platform):
    files = [RULES / f"{name}.py" for name in ("tensors", "waits", "processes", platform)]
    simulated(platform).pytest(*files)


def test_the_command_gives_another_its_devices(simulated):
    count = ["python", "-c", "import torch; print(torch.cuda.device_count())"]
    command = [sys.executable, "-m", "tests.simulator", "--devices", "3", "cuda", *count]
    assert subprocess.check_output(command, cwd=RULES.parents[2], text=True) == "3\n"


def test_without_a_compiler_it_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match=r"needs g\+\+"):
        build()
