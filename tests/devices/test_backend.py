"""Runs the tests of inside_cuda.py, which need the simulated GPU in their own process."""

from pathlib import Path


def test_the_cuda_backend_on_the_simulated_gpu(simulated):
    simulated("cuda").pytest(Path(__file__).with_name("inside_cuda.py"))
