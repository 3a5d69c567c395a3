"""Checks for `xb doctor` that the installed torch, torch_npu and CANN (Ascend's toolkit) are compatible.

The versions come from torch_npu's published compatibility table. A combination that the table neither confirms nor
rules out is reported with the status "unknown".
"""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from xbackend.libraries.extras import format_install_advice
from xbackend.spec.diagnosis import Diagnosis, installed_version

#: The torch_npu versions of each CANN release. Their first three numbers are the version of torch that they need.
_TORCH_NPU_BY_CANN = {
    "9.1.0": ("2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"),
    "9.0.0": ("2.9.0.post2", "2.8.0.post4", "2.7.1.post4"),
    "8.5.0": ("2.9.0", "2.8.0.post2", "2.7.1.post2", "2.6.0.post5"),
    "8.3.RC1": ("2.8.0", "2.7.1", "2.6.0.post3", "2.1.0.post17"),
    "8.2.RC1": ("2.6.0", "2.5.1.post1", "2.1.0.post13"),
    "8.1.RC1": ("2.5.1", "2.4.0.post4", "2.3.1.post6", "2.1.0.post12"),
    "8.0.0": ("2.4.0.post2", "2.3.1.post4", "2.1.0.post10"),
}
_USUAL_CANN_FOLDERS = (
    "/usr/local/Ascend/cann",
    "/usr/local/Ascend/ascend-toolkit",
    "~/Ascend/cann",
    "~/Ascend/ascend-toolkit",
)
#: Patterns for the files in CANN's folder that may state its version, best first.
_VERSION_FILES = ("ascend_*_install.info", "*/ascend_*_install.info", "*/version.info")
_SUBJECT = "Ascend's versions"


class _CannSearchResult(NamedTuple):
    """The result of looking for CANN. `version` is None if CANN was not found, or its version could not be read."""

    version: str | None
    diagnosis: Diagnosis


def diagnose(is_needed: bool) -> Iterator[Diagnosis]:
    """Yield one diagnosis for CANN's location, and one for the combination of versions.

    If torch_npu is not installed, this yields a single error if `is_needed`, and otherwise nothing.
    """
    torch_npu_version = installed_version("torch-npu")
    if torch_npu_version is None:
        if is_needed:
            advice = f"{format_install_advice('ascend')}, with the torch and torch-npu for your CANN"
            yield Diagnosis("error", "torch-npu", f"not installed. {advice}")
        return

    cann = _find_cann()
    yield cann.diagnosis
    yield _diagnose_combination(installed_version("torch") or "", torch_npu_version, cann.version)


def _diagnose_combination(torch_version: str, torch_npu_version: str, cann_version: str | None) -> Diagnosis:
    """Say whether the three versions are known to work together, known not to, or not listed."""
    found = f"torch {torch_version}, torch_npu {torch_npu_version}, CANN {cann_version or 'unknown'}"
    torch_npu_release = torch_npu_version.partition("+")[0]

    needed_torch = ".".join(torch_npu_release.split(".")[:3])
    if _parse_release(torch_version) != _parse_release(needed_torch):
        return Diagnosis("error", _SUBJECT, f"{found}: this torch_npu needs torch {needed_torch}")
    if re.search(r"\+(cu|rocm|xpu)", torch_version) or _torch_requires_cuda():
        return Diagnosis("error", _SUBJECT, f"{found}: torch_npu needs torch's CPU build")

    matching_canns = [cann for cann, releases in _TORCH_NPU_BY_CANN.items() if torch_npu_release in releases]
    if cann_version in matching_canns:
        return Diagnosis("ok", _SUBJECT, found)
    if matching_canns and cann_version in _TORCH_NPU_BY_CANN:
        listed = ", ".join(_TORCH_NPU_BY_CANN[cann_version])
        mismatch = f"this torch_npu is for CANN {matching_canns[0]}, while this CANN needs torch_npu {listed}"
        return Diagnosis("error", _SUBJECT, f"{found}: {mismatch}")
    return Diagnosis("unknown", _SUBJECT, f"{found}: no table lists these together")


def _parse_release(version: str) -> list[str]:
    """Return the major, minor and patch numbers. For example, "2.9.0+cpu" gives ["2", "9", "0"]."""
    return re.findall(r"\d+", version)[:3]


def _torch_requires_cuda() -> bool:
    """Return whether torch depends on NVIDIA's packages. PyPI's x86 build does, but has no +cu suffix."""
    for requirement in metadata.requires("torch") or ():
        if not requirement.startswith(("nvidia-", "cuda-")):
            continue
        marker = Requirement(requirement).marker
        if marker is None or marker.evaluate({"extra": ""}):
            return True
    return False


def _find_cann() -> _CannSearchResult:
    """Look for the CANN install whose set_env.sh has been sourced, and read its version."""
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home:
        return _CannSearchResult(
            None, Diagnosis("error", "CANN", f"ASCEND_HOME_PATH is not set. {_suggest_cann_setup()}")
        )
    if not os.path.isdir(home):
        problem = f"there is no folder {home}. Source the set_env.sh of an install"
        return _CannSearchResult(None, Diagnosis("error", "CANN", problem))

    version = _read_cann_version(Path(home))
    if version is None:
        return _CannSearchResult(None, Diagnosis("unknown", "CANN", f"no file in {home} states its version"))
    return _CannSearchResult(version.upper(), Diagnosis("ok", "CANN", f"{version} in {home}"))


def _suggest_cann_setup() -> str:
    """Return advice that names the set_env.sh of a CANN in a usual location, or else says to install CANN."""
    for folder in _USUAL_CANN_FOLDERS:
        script = os.path.expanduser(f"{folder}/set_env.sh")
        if os.path.isfile(script):
            return f"Run: source {script}"
    return "Install CANN, and source its set_env.sh"


def _read_cann_version(home: Path) -> str | None:
    """Return the value of the first `version=...` line in CANN's info files under `home`, or None if there is none."""
    for pattern in _VERSION_FILES:
        for file in sorted(home.glob(pattern)):
            if not os.access(file, os.R_OK) or not file.is_file():
                continue
            text = file.read_text(errors="replace")
            match = re.search(r"^version\s*=\s*(\S+)", text, re.IGNORECASE | re.MULTILINE)
            if match:
                return match[1]
    return None
