"""The host memory that this process may use: the machine's, or less under the limit of a container or a Slurm job."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_OWN_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    #: What can still be taken without swapping or being killed.
    available_bytes: int


@dataclass(frozen=True)
class _Controller:
    """The names that one version of Linux's memory cgroup gives to its files and to the rows of `memory.stat`."""

    limit_files: tuple[str, ...]
    usage_file: str
    #: The page cache counts as usage, but Linux gives it up before it kills anything.
    cache_rows: tuple[str, ...]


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
    """The least that the machine, this process's cgroup or any cgroup above it allows."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(total_bytes=machine.total, available_bytes=machine.available)]
    for folder, controller in _cgroups():
        bound = _bound_of(folder, controller)
        if bound is not None:
            bounds.append(bound)
    return HostMemory(
        total_bytes=min(bound.total_bytes for bound in bounds),
        available_bytes=min(bound.available_bytes for bound in bounds),
    )


def _cgroups() -> Iterator[tuple[Path, _Controller]]:
    """The folders of this process's memory cgroup and of its visible ancestors. Slurm limits a job, not its tasks."""
    memberships = _memberships()
    for line in _lines(_OWN_PROCESS / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind = file_system.split(" ")[0]
        options = file_system.split(" ")[-1].split(",")
        if kind not in memberships or (kind == "cgroup" and "memory" not in options):
            continue
        mounted_cgroup, mount_point = map(_unescaped, mount.split(" ")[3:5])
        # A container may be given only its own cgroup, under a name that differs from the one it is known by.
        inside = PurePosixPath()
        if memberships[kind].is_relative_to(mounted_cgroup) and ".." not in memberships[kind].parts:
            inside = memberships[kind].relative_to(mounted_cgroup)
        for level in (inside, *inside.parents):
            yield Path(mount_point) / level, _CONTROLLERS[kind]


def _memberships() -> dict[str, PurePosixPath]:
    """This process's memory cgroup, by the type of the file system that shows it."""
    memberships = {}
    for line in _lines(_OWN_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    return memberships


def _bound_of(folder: Path, controller: _Controller) -> HostMemory | None:
    """None if the cgroup sets no limit."""
    rows = (line.partition(" ") for line in _lines(folder / "memory.stat"))
    statistics = {name: int(value) for name, _, value in rows if value.isdecimal()}
    stated = [_number_in(folder / name) for name in controller.limit_files]
    # Version 1 also tells the limit of ancestors that a container cannot see.
    stated.append(statistics.get("hierarchical_memory_limit"))
    limits = [limit for limit in stated if limit is not None]
    if not limits:
        return None
    usage = _number_in(folder / controller.usage_file) or 0
    cache = sum(statistics.get(row, 0) for row in controller.cache_rows)
    held = max(usage - cache, 0)
    return HostMemory(total_bytes=min(limits), available_bytes=max(min(limits) - held, 0))


def _number_in(path: Path) -> int | None:
    """None if the file is absent, or says `max`."""
    lines = _lines(path)
    if lines and lines[0].isdecimal():
        return int(lines[0])
    return None


def _lines(path: Path) -> list[str]:
    """Of a file that the kernel writes. There are none on a system without it."""
    try:
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    except OSError:
        return []


def _unescaped(field: str) -> str:
    """`mountinfo` writes blanks and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
