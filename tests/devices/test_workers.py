"""A worker can use its device, although a device's driver does not survive a fork."""

from pathlib import Path

import pytest

from tests.jobs import exhaustive

#: A library that uses the device as it is imported, and a program that preloads it for a worker.
LIBRARY = """
import torch

torch.zeros(1, device=torch.accelerator.current_accelerator())


def add_on_device(rank_info):
    return torch.ones(2, device=torch.accelerator.current_accelerator()).sum().item()
"""
COMMAND = """
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers

preload(["eager_library"])
print(run_workers(1, "eager_library:add_on_device"))
"""


@pytest.mark.parametrize("platform", ["cuda", exhaustive("ascend")])
def test_a_worker_has_its_device_though_a_preloaded_library_opens_the_driver_as_it_is_imported(simulated, platform):
    Path("eager_library.py").write_text(LIBRARY)
    result = simulated(platform).run("python", "-c", COMMAND, path=[Path.cwd()])
    assert result.stdout == "[2.0]\n", result.stderr
