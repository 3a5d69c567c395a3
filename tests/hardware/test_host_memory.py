"""Memory limits, in files laid out as Linux shows them."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from xbackend.hardware import host_memory
from xbackend.hardware.host_memory import HostMemory

MACHINE = HostMemory(total_bytes=1000, available_bytes=800)
#: What version 1 says where there is no limit.
UNLIMITED = 9223372036854771712


def lay_out_cgroups(version, own, cgroups, mounted="/"):
    """Returns what stands for /proc/self. `cgroups` has each one's files, by its path below the mount point."""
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


def v1(limit, usage, stat=""):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


def v2(limit, usage, stat="", high="max"):
    return {"memory.max": limit, "memory.high": high, "memory.current": usage, "memory.stat": stat}


CASES = {
    "no limit": (2, "/user", {"user": v2("max", 100)}, "/", MACHINE),
    "no limit in version 1": (1, "/", {"": v1(UNLIMITED, 100)}, "/", MACHINE),
    "a limit above the machine's": (2, "/", {"": v2(5000, 100)}, "/", MACHINE),
    "a container": (2, "/", {"": v2(500, 100)}, "/", HostMemory(500, 400)),
    "throttled": (2, "/", {"": v2("max", 100, high=300)}, "/", HostMemory(300, 200)),
    "over its limit": (2, "/", {"": v2("max", 350, high=300)}, "/", HostMemory(300, 0)),
    "page cache, but not shared memory": (
        *(2, "/", {"": v2(500, 500, "file 400\nshmem 100\nactive_file 50\ninactive_file 250")}, "/"),
        HostMemory(500, 300),
    ),
    "a Slurm job": (
        *(2, "/job/step/task", {"job": v2(600, 450), "job/step": v2(500, 90), "job/step/task": v2("max", 9)}, "/"),
        HostMemory(500, 150),
    ),
    "a Slurm job in version 1": (
        *(1, "/slurm/job/task", {"slurm/job": v1(600, 450, "total_inactive_file 50"), "slurm/job/task": {}}, "/"),
        HostMemory(600, 200),
    ),
    "only its own cgroup mounted": (1, "/docker/abc", {"": v1(500, 100)}, "/docker/abc", HostMemory(500, 400)),
    "mounted under another name": (1, "/kubepods/abc", {"": v1(500, 100)}, "/other", HostMemory(500, 400)),
    "a pod's limit that is out of sight": (
        *(1, "/pod/abc", {"": v1(UNLIMITED, 100, "hierarchical_memory_limit 400")}, "/pod/abc"),
        HostMemory(400, 300),
    ),
}


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=800))


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(case, monkeypatch):
    version, own, cgroups, mounted, expected = CASES[case]
    monkeypatch.setattr(host_memory, "_OWN_PROCESS", lay_out_cgroups(version, own, cgroups, mounted))
    assert host_memory.host_memory() == expected


def test_a_system_without_cgroups_has_the_machines_memory(monkeypatch):
    monkeypatch.setattr(host_memory, "_OWN_PROCESS", Path("absent"))
    assert host_memory.host_memory() == MACHINE
