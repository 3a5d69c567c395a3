"""A machine with simulated devices, on which commands run as a user would run them."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.simulator.build import build

#: torch's device type for each platform.
DEVICE_TYPES = {"cuda": "cuda", "ascend": "npu"}
_HERE = Path(__file__).parent
#: A command inherits only these variables. Libraries that the tests have imported set others, which would hide faults.
_INHERITED = ("HOME", "LANG", "LD_LIBRARY_PATH", "TMPDIR", "XDG_CACHE_HOME")
_TIMEOUT_SECONDS = 280


def device_variables(platform, devices=2):
    """Return the environment variables that give every Python process the platform's simulated devices."""
    folder = build()
    import_path = [_HERE / "site"]
    variables = {
        "SIMULATED_LIBRARY": str(folder / "simulator.so"),
        "SIMULATED_DEVICE": DEVICE_TYPES[platform],
        "SIMULATED_DEVICE_COUNT": str(devices),
    }
    if platform == "ascend":
        import_path += [_HERE / "npu_site", folder]
        variables["ASCEND_HOME_PATH"] = str(folder / "cann")

    variables["PYTHONPATH"] = os.pathsep.join(str(entry) for entry in import_path)
    return variables


@dataclass(frozen=True)
class SimulatedMachine:
    """A machine with two simulated devices of one platform: cuda or ascend."""

    platform: str

    def run(self, *command, path=(), timeout=_TIMEOUT_SECONDS, **variables):
        """Run a command of this Python environment, with no hub in reach, and return the completed process.

        `path` has more folders for PYTHONPATH, and `variables` are more environment variables.
        """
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
        """Run `xb` for this platform, assert that it succeeds, and return the completed process."""
        result = self.run("xb", *arguments, "--platform", self.platform, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def pytest(self, *files):
        """Run test files that need the device in their own process, and assert that they pass."""
        result = self.run("python", "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", *files)
        assert result.returncode == 0, result.stdout + result.stderr
