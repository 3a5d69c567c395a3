"""Checks the installed libraries for `xb doctor`, without importing any of them into this process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from xbackend.spec.diagnosis import Diagnosis, installed_version
from xbackend.spec.registry import backend_specs

#: Each distribution that every platform needs, with the folder that it is imported from.
_REQUIRED_LIBRARIES = {
    "torch": "torch",
    "megatron-core": "megatron/core",
    "deepspeed": "deepspeed",
    "transformers": "transformers",
    "diffusers": "diffusers",
    "peft": "peft",
}
_IMPORT_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class _InstalledCopy:
    """One installation of a library that was found on `sys.path`."""

    path: Path
    version: str


def check_libraries() -> Iterator[Diagnosis]:
    """Yield a diagnosis for each required library, and for each platform's library that is installed."""
    allowed_versions = {}
    for line in metadata.requires("xbackend") or ():
        requirement = Requirement(line)
        allowed_versions[requirement.name] = requirement.specifier

    folders = dict(_REQUIRED_LIBRARIES)
    for spec in backend_specs():
        folders.update(spec.libraries)

    for name, folder in folders.items():
        diagnosis = _check_library(name, folder, allowed_versions.get(name))
        if diagnosis is not None:
            yield diagnosis


def _check_library(name: str, folder: str, allowed_versions: SpecifierSet | None) -> Diagnosis | None:
    """Check that a library is installed once, in an allowed version. Return None if it is optional and absent."""
    copies = _find_copies(name, folder)
    if len(copies) > 1:
        lines = [f"installed {len(copies)} times, and the copies may mix. Keep one:"]
        lines += [f"{copy.version} in {copy.path}" for copy in copies]
        return Diagnosis("error", name, "\n".join(lines))

    version = installed_version(name)
    if version is None:
        if copies:
            return Diagnosis("unknown", name, f"a copy of no known version, in {copies[0].path}")
        if name in _REQUIRED_LIBRARIES:
            return Diagnosis("error", name, "not installed. Install xbackend with its dependencies")
        return None

    if allowed_versions is not None and not allowed_versions.contains(version, prereleases=True):
        return Diagnosis("error", name, f"{version}, but xbackend needs {allowed_versions}")
    if copies:
        return Diagnosis("ok", name, f"{version} in {copies[0].path}")
    return Diagnosis("ok", name, version)


def _find_copies(name: str, folder: str) -> list[_InstalledCopy]:
    """Return each copy of a library on `sys.path`.

    A broken upgrade leaves the metadata of two versions beside one folder, which counts as two copies.
    """
    roots = dict.fromkeys(os.path.realpath(entry) for entry in sys.path)
    copies = []
    for root in roots:
        if not os.path.isfile(os.path.join(root, folder, "__init__.py")):
            continue
        versions = [distribution.version for distribution in metadata.distributions(name=name, path=[root])]
        for version in versions or ["an unknown version"]:
            copies.append(_InstalledCopy(Path(root, folder), version))
    return copies


def check_torch_import() -> Diagnosis:
    """Import torch in another process. If that fails, say whether torch or a device plug-in of it is to blame."""
    failure = _find_import_error()
    if failure is None:
        return Diagnosis("ok", "import torch", "works")

    failure_without_plugins = _find_import_error(TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    if failure_without_plugins is not None:
        return Diagnosis("error", "import torch", f"fails: {failure}\nInstall torch again")

    plugins = {entry_point.name for entry_point in metadata.entry_points(group="torch.backends")}
    plugin_names = " and ".join(sorted(plugins))
    lines = [f"fails, since it loads {plugin_names}, which cannot load: {failure}"]
    for spec in backend_specs():
        if plugins.intersection(spec.libraries.values()):
            lines.append(spec.load_advice)
    return Diagnosis("error", "import torch", "\n".join(lines))


def _find_import_error(**variables: str) -> str | None:
    """Return why `import torch` fails in a new process with these extra variables, or None if it works."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", "import torch"],
            env=os.environ | variables,
            capture_output=True,
            errors="replace",
            timeout=_IMPORT_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the import took more than {_IMPORT_TIMEOUT_SECONDS} s"
    if result.returncode == 0:
        return None
    return _find_first_exception(result.stderr) or f"status {result.returncode}"


def _find_first_exception(stderr: str) -> str | None:
    """Return the first line of a traceback that states an exception, such as "ImportError: libhccl.so: ...".

    The first exception is the root cause. The one that torch raises after it says only that a plug-in failed.
    """
    for line in stderr.splitlines():
        # The lines that show stack frames are indented.
        if not line[:1].isalpha() or line.startswith("Traceback"):
            continue
        if "Error" in line or "Exception" in line:
            return line
    return None
