"""A machine with simulated devices, on which commands run as a user would run them."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.simulator.build import build

DEVICE_TYPES = {"cuda": "cuda", "ascend": "npu"}
_HERE = Path(__file__).parent
#: All else is left behind. Libraries that the tests have imported set variables which would hide faults.
_INHERITED = ("HOME", "LANG", "LD_LIBRARY_PATH", "TMPDIR", "XDG_CACHE_HOME")
_TIMEOUT_SECONDS = 280


def device_variables(platform, devices=2):
    """The variables that give every Python process the platform's simulated devices."""
    folder = build()
    path = [_HERE / "site"]
    variables = {
        "SIMULATED_LIBRARY": str(folder / "simulator.so"),
        "SIMULATED_DEVICE": DEVICE_TYPES[platform],
        "SIMULATED_DEVICE_COUNT": str(devices),
    }
    if platform == "ascend":
        path += [_HERE / "npu_site", folder]
        variables["ASCEND_HOME_PATH"] = str(folder / "cann")
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, path))}


@dataclass(frozen=True)
class SimulatedMachine:
    platform: str

    def run(self, *command, path=(), timeout=_TIMEOUT_SECONDS, **variables):
        """Runs a command of this environment, with no hub in reach. `path` has more folders for PYTHONPATH."""
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= device_variables(self.platform)
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
        environment["PYTHONPATH"] = os.pathsep.join([environment["PYTHONPATH"], *map(str, path)])
        environment["HF_HUB_OFFLINE"] = "1"
        environment["OMP_NUM_THREADS"] = "1"  # Two tests run at once.
        return subprocess.run(
            [str(word) for word in command],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def xb(self, *arguments, **options):
        """Runs `xb` for this platform, and requires that it succeeds."""
        result = self.run("xb", *arguments, "--platform", self.platform, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def pytest(self, *files):
        """Runs tests that need the device in their own process, and requires that they pass."""
        result = self.run("python", "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", *files)
        assert result.returncode == 0, result.stdout + result.stderr
