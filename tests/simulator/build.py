"""Compiles the simulator's C++ library for the installed torch."""

import hashlib
import shutil
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

SOURCES = Path(__file__).with_name("native")
_BUILDS = Path(__file__).parents[2] / "build" / "simulator"


class Unavailable(Exception):
    """This machine cannot have the simulated device. The message says why."""


def torch_folder():
    return Path(find_spec("torch").origin).parent


def build():
    """Compile the simulator unless an up-to-date build exists, and return the build's folder.

    The folder has `simulator.so`, and the metadata of a fake install of torch_npu and CANN.
    """
    if shutil.which("g++") is None:
        raise Unavailable("the simulated device needs g++, which is not on PATH")
    if Version(metadata.version("torch")).release < (2, 11):
        raise Unavailable("the simulated device needs torch 2.11 or later")

    digest = hashlib.sha256(f"{torch_folder()} {metadata.version('torch')}".encode())
    for source in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    folder = _BUILDS / digest.hexdigest()[:16]

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "simulator.so").exists():
            _write_torch_npu_metadata(folder)
            _write_cann_record(folder / "cann")
            _compile(folder / "unfinished.so")
            (folder / "unfinished.so").rename(folder / "simulator.so")
    return folder


def _compile(target):
    libraries = torch_folder() / "lib"
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch_folder() / "include"]
    command += [SOURCES / "library.cpp", "-o", target, f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    command += ["-lc10", "-ltorch_cpu"]
    if (libraries / "libtorch_cuda.so").exists():
        # libtorch_cuda must load first, so that the simulator's registrations replace its own.
        command += ["-Wl,--no-as-needed", "-ltorch_cuda"]
    subprocess.run(command, check=True)


def _write_torch_npu_metadata(folder):
    """Write the entry point through which `import torch` loads the simulated torch_npu, as it would the real one."""
    version = metadata.version("torch").partition("+")[0]
    record = folder / f"torch_npu-{version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch-npu\nVersion: {version}\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")


def _write_cann_record(home):
    """Write the file from which DeepSpeed and `xb doctor` read CANN's version."""
    home.mkdir(exist_ok=True)
    (home / "ascend_toolkit_install.info").write_text("package_name=Ascend-cann-toolkit\nversion=9.1.0\n")
