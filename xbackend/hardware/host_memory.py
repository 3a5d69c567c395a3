"""Finds how much host memory this process may use.

psutil reports the whole machine's memory. A container or a Slurm job may allow less through a Linux cgroup, so this
module also reads the limits of cgroup versions 1 and 2.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_OWN_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class HostMemory:
    """A memory limit, and the part of it that is still free."""

    total_bytes: int
    #: The bytes that this process can still take without swapping or being killed.
    available_bytes: int


@dataclass(frozen=True)
class _Controller:
    """The names that one version of Linux's memory cgroup gives to its files and to the rows of `memory.stat`."""

    limit_files: tuple[str, ...]
    usage_file: str
    #: The page cache counts as usage, but Linux gives it up before it kills anything.
    cache_rows: tuple[str, ...]


@dataclass(frozen=True)
class _CgroupMount:
    """A mounted cgroup hierarchy."""

    #: "cgroup" for version 1, or "cgroup2".
    file_system: str
    #: The path of the cgroup that appears at `mount_point`.
    root: str
    mount_point: Path


_CONTROLLERS = {
    "cgroup": _Controller(
        limit_files=("memory.limit_in_bytes",),
        usage_file="memory.usage_in_bytes",
        cache_rows=("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Controller(
        limit_files=("memory.max", "memory.high"),
        usage_file="memory.current",
        cache_rows=("active_file", "inactive_file"),
    ),
}


def host_memory() -> HostMemory:
    """Return the least memory that the machine, this process's cgroup or any cgroup above it allows."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(total_bytes=machine.total, available_bytes=machine.available)]
    for folder, controller in _find_memory_cgroups():
        bound = _read_cgroup_memory(folder, controller)
        if bound is not None:
            bounds.append(bound)
    return HostMemory(
        total_bytes=min(bound.total_bytes for bound in bounds),
        available_bytes=min(bound.available_bytes for bound in bounds),
    )


def _find_memory_cgroups() -> Iterator[tuple[Path, _Controller]]:
    """Yield the folder and controller of this process's memory cgroup, and of each ancestor that is visible.

    The ancestors matter because Slurm puts its limit on a job, and not on the job's tasks.
    """
    own_cgroups = _read_own_cgroup_paths()
    for mount in _read_memory_mounts():
        if mount.file_system not in own_cgroups:
            continue

        # A container may mount only its own cgroup, under another path than /proc/self/cgroup reports. The mount point
        # itself is then the process's cgroup.
        own_cgroup = own_cgroups[mount.file_system]
        relative_path = PurePosixPath()
        if own_cgroup.is_relative_to(mount.root) and ".." not in own_cgroup.parts:
            relative_path = own_cgroup.relative_to(mount.root)
        for level in (relative_path, *relative_path.parents):
            yield mount.mount_point / level, _CONTROLLERS[mount.file_system]


def _read_memory_mounts() -> Iterator[_CgroupMount]:
    """Yield the mounts of cgroup version 2, and those of version 1 that have the memory controller.

    A line of /proc/self/mountinfo reads "36 25 0:31 /root/cgroup /mount/point rw - cgroup cgroup rw,memory".
    """
    for line in _read_lines(_OWN_PROCESS / "mountinfo"):
        mount_part, _, file_system_part = line.partition(" - ")
        file_system_fields = file_system_part.split(" ")
        file_system = file_system_fields[0]
        options = file_system_fields[-1].split(",")

        is_version_1_memory = file_system == "cgroup" and "memory" in options
        if file_system == "cgroup2" or is_version_1_memory:
            root, mount_point = mount_part.split(" ")[3:5]
            yield _CgroupMount(file_system, root=_unescape(root), mount_point=Path(_unescape(mount_point)))


def _read_own_cgroup_paths() -> dict[str, PurePosixPath]:
    """Map "cgroup" (version 1) and "cgroup2" to the path of this process's memory cgroup in that hierarchy.

    A line of /proc/self/cgroup reads "4:memory:/slurm/job_7" in version 1, and "0::/slurm/job_7" in version 2.
    """
    memberships = {}
    for line in _read_lines(_OWN_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    return memberships


def _read_cgroup_memory(folder: Path, controller: _Controller) -> HostMemory | None:
    """Return the memory that the cgroup in `folder` allows, or None if it sets no limit."""
    statistics = {}
    for line in _read_lines(folder / "memory.stat"):
        row, _, value = line.partition(" ")
        if value.isdecimal():
            statistics[row] = int(value)

    configured_limits = [_read_number(folder / name) for name in controller.limit_files]
    # Version 1 also reports the limit of ancestors that a container cannot see.
    configured_limits.append(statistics.get("hierarchical_memory_limit"))
    limits = [limit for limit in configured_limits if limit is not None]
    if not limits:
        return None
    limit = min(limits)

    usage = _read_number(folder / controller.usage_file) or 0
    cache = sum(statistics.get(row, 0) for row in controller.cache_rows)
    unreclaimable_bytes = max(usage - cache, 0)
    return HostMemory(total_bytes=limit, available_bytes=max(limit - unreclaimable_bytes, 0))


def _read_number(path: Path) -> int | None:
    """Return the number in a cgroup's file, or None if the file is absent or says `max`."""
    lines = _read_lines(path)
    if lines and lines[0].isdecimal():
        return int(lines[0])
    return None


def _read_lines(path: Path) -> list[str]:
    """Return the lines of a file that the kernel writes, or no lines if this system lacks the file."""
    try:
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    except OSError:
        return []


def _unescape(field: str) -> str:
    """Undo the octal escapes in which `mountinfo` writes blanks and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
