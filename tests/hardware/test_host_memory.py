"""Memory limits, in files laid out as Linux shows them."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from xbackend.hardware import host_memory
from xbackend.hardware.host_memory import HostMemory

MACHINE = HostMemory(total_bytes=1000, available_bytes=800)
#: Version 1 of cgroups gives this number where there is no limit.
UNLIMITED = 9223372036854771712


def lay_out_cgroups(version, own, cgroups, mounted="/"):
    """Write a tree of cgroups, and return a folder to use in place of /proc/self.

    `own` is the process's cgroup, and `mounted` the one at the mount point. `cgroups` has the files of each cgroup,
    by its path below the mount point.
    """
    process = Path("proc").absolute()
    process.mkdir(exist_ok=True)
    mount_point = Path("control groups").absolute()
    for name, files in cgroups.items():
        (mount_point / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (mount_point / name / file).write_text(f"{content}\n")

    escaped = str(mount_point).replace(" ", r"\040")
    mounts = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    if version == 1:
        (process / "cgroup").write_text(f"5:cpu,cpuacct:/other\n4:memory:{own}\n0::/\n")
        mounts.append(f"39 22 0:35 / {process} rw shared:8 - cgroup cgroup rw,cpu,cpuacct")
        mounts.append(f"40 22 0:36 {mounted} {escaped} rw shared:9 - cgroup cgroup rw,memory")
        mounts.append(f"41 22 0:37 / {process} rw - cgroup2 cgroup2 rw")
    else:
        (process / "cgroup").write_text(f"0::{own}\n")
        mounts.append(f"40 22 0:36 {mounted} {escaped} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate")
    (process / "mountinfo").write_text("\n".join(mounts) + "\n")
    return process


def v1_files(*, limit, usage, stat=""):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


def v2_files(*, limit="max", usage, stat="", high="max"):
    return {"memory.max": limit, "memory.high": high, "memory.current": usage, "memory.stat": stat}


@dataclass(kw_only=True)
class Case:
    """The arguments of `lay_out_cgroups`, and the total and available bytes that they allow."""

    version: int = 2
    own: str = "/"
    mounted: str = "/"
    cgroups: dict
    expected: HostMemory


CASES = {
    "no limit": Case(own="/user", cgroups={"user": v2_files(usage=100)}, expected=MACHINE),
    "no limit in version 1": Case(version=1, cgroups={"": v1_files(limit=UNLIMITED, usage=100)}, expected=MACHINE),
    "a limit above the machine's": Case(cgroups={"": v2_files(limit=5000, usage=100)}, expected=MACHINE),
    "a container": Case(cgroups={"": v2_files(limit=500, usage=100)}, expected=HostMemory(500, 400)),
    "throttled": Case(cgroups={"": v2_files(usage=100, high=300)}, expected=HostMemory(300, 200)),
    "over its limit": Case(cgroups={"": v2_files(usage=350, high=300)}, expected=HostMemory(300, 0)),
    "page cache, but not shared memory": Case(
        cgroups={"": v2_files(limit=500, usage=500, stat="file 400\nshmem 100\nactive_file 50\ninactive_file 250")},
        expected=HostMemory(500, 300),
    ),
    "a Slurm job": Case(
        own="/job/step/task",
        cgroups={
            "job": v2_files(limit=600, usage=450),
            "job/step": v2_files(limit=500, usage=90),
            "job/step/task": v2_files(usage=9),
        },
        expected=HostMemory(500, 150),
    ),
    "a Slurm job in version 1": Case(
        version=1,
        own="/slurm/job/task",
        cgroups={"slurm/job": v1_files(limit=600, usage=450, stat="total_inactive_file 50"), "slurm/job/task": {}},
        expected=HostMemory(600, 200),
    ),
    "only its own cgroup mounted": Case(
        version=1,
        own="/docker/abc",
        mounted="/docker/abc",
        cgroups={"": v1_files(limit=500, usage=100)},
        expected=HostMemory(500, 400),
    ),
    "mounted under another name": Case(
        version=1,
        own="/kubepods/abc",
        mounted="/other",
        cgroups={"": v1_files(limit=500, usage=100)},
        expected=HostMemory(500, 400),
    ),
    "a pod's limit that is out of sight": Case(
        version=1,
        own="/pod/abc",
        mounted="/pod/abc",
        cgroups={"": v1_files(limit=UNLIMITED, usage=100, stat="hierarchical_memory_limit 400")},
        expected=HostMemory(400, 300),
    ),
}


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=800))


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_the_tightest_limit_counts(case, monkeypatch):
    process = lay_out_cgroups(case.version, case.own, case.cgroups, mounted=case.mounted)
    monkeypatch.setattr(host_memory, "_OWN_PROCESS", process)
    assert host_memory.host_memory() == case.expected


def test_a_system_without_cgroups_has_the_machines_memory(monkeypatch):
    monkeypatch.setattr(host_memory, "_OWN_PROCESS", Path("absent"))
    assert host_memory.host_memory() == MACHINE
