"""Which torch, torch_npu and CANN go together, by torch_npu's own table, and which this machine has."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from xbackend.libraries.extras import how_to_install
from xbackend.spec.diagnosis import Diagnosis, installed_version

#: By CANN release: its torch_npu packages, whose first three numbers are torch's version.
_RELEASES = {
    "9.1.0": "2.12.0 2.11.0 2.10.0.post4 2.9.0.post6 2.7.1.post8",
    "9.0.0": "2.9.0.post2 2.8.0.post4 2.7.1.post4",
    "8.5.0": "2.9.0 2.8.0.post2 2.7.1.post2 2.6.0.post5",
    "8.3.RC1": "2.8.0 2.7.1 2.6.0.post3 2.1.0.post17",
    "8.2.RC1": "2.6.0 2.5.1.post1 2.1.0.post13",
    "8.1.RC1": "2.5.1 2.4.0.post4 2.3.1.post6 2.1.0.post12",
    "8.0.0": "2.4.0.post2 2.3.1.post4 2.1.0.post10",
}
_INSTALLS = [f"{root}/Ascend/{name}" for root in ("/usr/local", "~") for name in ("cann", "ascend-toolkit")]
_RECORDS = ("ascend_*_install.info", "*/ascend_*_install.info", "*/version.info")
_SUBJECT = "Ascend's versions"


def diagnose(is_needed: bool) -> Iterator[Diagnosis]:
    torch, plugin = installed_version("torch") or "", installed_version("torch-npu")
    if plugin is None:
        if is_needed:
            advice = f"{how_to_install('ascend')}, with the torch and torch-npu for your CANN"
            yield Diagnosis("error", "torch-npu", f"not installed. {advice}")
        return
    cann, where = _cann()
    yield where
    versions, plugin = f"torch {torch}, torch_npu {plugin}, CANN {cann or 'unknown'}", plugin.partition("+")[0]
    needed = ".".join(plugin.split(".")[:3])
    fitting = [release for release, packages in _RELEASES.items() if plugin in packages.split()]
    if re.findall(r"\d+", torch)[:3] != re.findall(r"\d+", needed)[:3]:
        yield Diagnosis("error", _SUBJECT, f"{versions}: this torch_npu needs torch {needed}")
    elif re.search(r"\+(cu|rocm|xpu)", torch) or _needs_cuda():
        yield Diagnosis("error", _SUBJECT, f"{versions}: torch_npu needs torch's CPU build")
    elif cann in fitting:
        yield Diagnosis("ok", _SUBJECT, versions)
    elif fitting and cann in _RELEASES:
        others = _RELEASES[cann].replace(" ", ", ")
        yield Diagnosis(
            "error", _SUBJECT, f"{versions}: this torch_npu is for CANN {fitting[0]}, this CANN for {others}"
        )
    else:
        yield Diagnosis("unknown", _SUBJECT, f"{versions}: no table lists these together")


def _needs_cuda() -> bool:
    """The usual build for x86 has CUDA, and no word of that in its version."""
    needs = (need for need in metadata.requires("torch") or () if need.startswith(("nvidia-", "cuda-")))
    return any(not (marker := Requirement(need).marker) or marker.evaluate({"extra": ""}) for need in needs)


def _cann() -> tuple[str | None, Diagnosis]:
    if not (home := os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")):
        scripts = filter(os.path.isfile, (os.path.expanduser(f"{folder}/set_env.sh") for folder in _INSTALLS))
        fix = f"Run: source {script}" if (script := next(scripts, None)) else "Install CANN, and source its set_env.sh"
        return None, Diagnosis("error", "CANN", f"ASCEND_HOME_PATH is not set. {fix}")
    if not os.path.isdir(home):
        return None, Diagnosis("error", "CANN", f"there is no folder {home}. Source the set_env.sh of an install")
    for record in (path for pattern in _RECORDS for path in sorted(Path(home).glob(pattern))):
        text = record.read_text(errors="replace") if os.access(record, os.R_OK) and record.is_file() else ""
        if found := re.search(r"^version\s*=\s*(\S+)", text, re.I | re.M):
            return found[1].upper(), Diagnosis("ok", "CANN", f"{found[1]} in {home}")
    return None, Diagnosis("unknown", "CANN", f"nothing in {home} tells its version")
