import os
from dataclasses import dataclass

import pytest
import torch

from tests.simulator.build import Unavailable, build
from tests.simulator.machine import SimulatedMachine
from xbackend.cli.app import main
from xbackend.launch.processes import preload, start_fork_server
from xbackend.libraries.extensions import hide_extensions

hide_extensions()  # As `xb` does, and before any test module imports a library.


@pytest.fixture(scope="session", autouse=True)
def _fork_server(tmp_path_factory):
    """Import the libraries once. Every test's ranks are forked from that process."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    # Two tests run at once, and threads that spin on a busy core can slow a rank tenfold.
    os.environ["OMP_NUM_THREADS"] = "1"
    preload(["bitsandbytes", "optimi", "pytorch_optimizer", "tests.harness"])
    start_fork_server()
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def simulated():
    """Makes a machine with a platform's simulated devices. Without a compiler the test is skipped, except in CI."""
    try:
        build()
    except Unavailable as reason:
        if os.environ.get("XB_REQUIRE_SIMULATOR"):
            raise
        pytest.skip(str(reason))
    return SimulatedMachine


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def xb(capsys):
    """Run the command in this process. What workers print is not in the result."""

    def run(*arguments):
        before = dict(os.environ)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        os.environ.clear()
        os.environ.update(before)
        return Result(stop.value.code, *capsys.readouterr())

    return run
