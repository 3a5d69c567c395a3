"""The libraries on the import path, of which none is imported here."""

import os
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from xbackend.spec.diagnosis import Diagnosis, installed_version
from xbackend.spec.registry import backend_specs

#: By distribution: the folder that it is imported from.
_LIBRARIES = {
    "torch": "torch",
    "megatron-core": "megatron/core",
    "deepspeed": "deepspeed",
    "transformers": "transformers",
    "diffusers": "diffusers",
    "peft": "peft",
}
_IMPORT_SECONDS = 300


def libraries() -> Iterator[Diagnosis]:
    wanted = {need.name: need.specifier for need in map(Requirement, metadata.requires("xbackend") or ())}
    optional = {name: folder for spec in backend_specs() for name, folder in spec.libraries.items()}
    for name, folder in (_LIBRARIES | optional).items():
        copies, version = _copies(name, folder), installed_version(name)
        if len(copies) > 1:
            listed = "".join(f"\n{found} in {path}" for path, found in copies)
            yield Diagnosis("error", name, f"installed {len(copies)} times, which may mix. Keep one:{listed}")
        elif version is None and name in _LIBRARIES and not copies:
            yield Diagnosis("error", name, "not installed. Install xbackend with its dependencies")
        elif version is None and copies:
            yield Diagnosis("unknown", name, f"a copy of no known version, in {copies[0][0]}")
        elif version and name in wanted and not wanted[name].contains(version, prereleases=True):
            yield Diagnosis("error", name, f"{version}, but xbackend needs {wanted[name]}")
        elif version:
            yield Diagnosis("ok", name, version + "".join(f" in {path}" for path, _ in copies))


def _copies(name: str, folder: str) -> list[tuple[Path, str]]:
    """Each with its version. Two records of versions beside one folder are left by a broken upgrade."""
    copies = []
    for root in dict.fromkeys(os.path.realpath(entry) for entry in sys.path):
        if os.path.isfile(os.path.join(root, folder, "__init__.py")):
            versions = [found.version for found in metadata.distributions(name=name, path=[root])]
            copies += [(Path(root, folder), version) for version in versions or ["an unknown version"]]
    return copies


def torch_import() -> Diagnosis:
    """In another process, since a plug-in that cannot load takes torch with it."""
    if (failure := _import_failure()) is None:
        return Diagnosis("ok", "import torch", "works")
    if _import_failure(TORCH_DEVICE_BACKEND_AUTOLOAD="0") is not None:
        return Diagnosis("error", "import torch", f"fails: {failure}\nInstall torch again")
    plugins = sorted({point.name for point in metadata.entry_points(group="torch.backends")})
    advice = [spec.load_advice for spec in backend_specs() if {*plugins} & {*spec.libraries.values()}]
    lines = [f"fails, since it loads {' and '.join(plugins)}, which cannot load: {failure}", *advice]
    return Diagnosis("error", "import torch", "\n".join(lines))


def _import_failure(**variables: str) -> str | None:
    command = [sys.executable, "-P", "-c", "import torch"]
    try:
        result = subprocess.run(
            command, env=os.environ | variables, capture_output=True, errors="replace", timeout=_IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it took more than {_IMPORT_SECONDS} s"
    if result.returncode == 0:
        return None
    # The first error is the cause. torch's own, which follows, says only that a plug-in failed.
    errors = (line for line in result.stderr.splitlines() if line[:1].isalpha() and not line.startswith("Traceback"))
    return next((line for line in errors if "Error" in line or "Exception" in line), f"status {result.returncode}")
