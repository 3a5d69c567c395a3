"""The simulator keeps its rules. A process has one device type for life, so the tests in rules/ run in their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.build import Unavailable, build

CHECKOUT = Path(__file__).parents[2]
RULES = Path(__file__).with_name("rules")


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_every_rule_holds(simulated, platform):
    files = [RULES / f"{name}.py" for name in ("tensors", "waits", "processes", platform)]
    simulated(platform).pytest(*files)


def test_the_command_gives_another_its_devices(simulated):
    count_devices = ["python", "-c", "import torch; print(torch.cuda.device_count())"]
    command = [sys.executable, "-m", "tests.simulator", "--devices", "3", "cuda", *count_devices]

    output = subprocess.check_output(command, cwd=CHECKOUT, text=True)

    assert output == "3\n"


def test_without_a_compiler_the_build_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match=r"needs g\+\+"):
        build()
