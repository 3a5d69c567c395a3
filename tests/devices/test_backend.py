"""Runs the tests of inside_cuda.py and inside_experts.py, which need a simulated device in their own process."""

from pathlib import Path

import pytest

from tests.jobs import exhaustive


def test_the_cuda_backend_on_the_simulated_gpu(simulated):
    simulated("cuda").pytest(Path(__file__).with_name("inside_cuda.py"))


@pytest.mark.parametrize("platform", ["cuda", exhaustive("ascend")])
def test_routed_experts_on_the_simulated_devices(simulated, platform):
    simulated(platform).pytest(Path(__file__).with_name("inside_experts.py"))
