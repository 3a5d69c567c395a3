"""Loads the hardware table, which gives the planner each device's memory, peak rates and link speeds.

Each row is a TOML table such as `[my-gpu]`, parsed into a `Hardware`. Rows come from each platform's hardware.toml, and
from the user's files in XB_HARDWARE. A row is looked up by its name, or detected from the devices in this machine.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from xbackend.errors import InputError, suggest
from xbackend.files.documents import parse_toml, read_document
from xbackend.hardware.host_memory import host_memory
from xbackend.job.problems import validate
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import backend_spec, backend_specs, is_built_in, note_once
from xbackend.spec.table import NonEmptyStr, NonNegativeFloat, PositiveFloat, PositiveInt, Table

GIB = 2**30
#: This variable lists the user's own hardware files, separated as in PATH.
_USER_FILES_VARIABLE = "XB_HARDWARE"
Precision = Literal["fp32", "bf16", "fp16"]
_ShareOfPeak = Annotated[float, Field(gt=0, le=1)]
_TomlTable = dict[str, Any]


class Hardware(Table):
    """One kind of device, and the links between such devices. docs/planning.md explains each key.

    Rates are per device, and those of links are per direction. `gbps` stands for gigabytes per second.
    """

    name: NonEmptyStr
    platform: NonEmptyStr
    #: Where the figures come from.
    source: str = ""
    #: Words that must all occur in a detected device's name for this row to apply. If empty, no device matches.
    matches: str = ""
    memory_gib: PositiveFloat
    #: Whether all ranks of a node share `memory_gib`, as on a CPU.
    is_memory_shared: bool = False
    #: The memory that the driver takes.
    reserved_gib: NonNegativeFloat = 0.0
    #: The memory that the collective library takes for each process group.
    communicator_mib: NonNegativeFloat = 0.0
    #: The peak rate of each precision that the device supports.
    tflops: dict[Precision, PositiveFloat]
    #: The peak rate of fp32 under `backend.tf32`. 0 means that TF32 gains nothing.
    tf32_tflops: NonNegativeFloat = 0.0
    #: The fractions of the peak rate that a large matrix product and fused attention reach.
    matmul_share: _ShareOfPeak = 0.8
    attention_share: _ShareOfPeak = 0.55
    attention_kernel: NonEmptyStr = "fused attention"
    #: The precisions in which attention is fused. None means all those of `tflops`.
    attention_precisions: list[Precision] | None = None
    #: Whether the fused attention kernel supports dropout.
    attention_drops_out: bool = True
    memory_gbps: PositiveFloat
    launch_microseconds: NonNegativeFloat = 8.0
    devices_per_node: PositiveInt = 8
    topology: Literal["switch", "mesh"] = "switch"
    #: The bandwidths between devices in a node, between nodes, and between a device and its host.
    link_gbps: PositiveFloat
    network_gbps: PositiveFloat = 25.0
    host_gbps: PositiveFloat = 25.0

    def with_tf32_setting(self, job: Job) -> "Hardware":
        """Return this row with TF32's rate in place of fp32's, if the job turns TF32 on and the device has it."""
        tflops = dict(self.tflops)
        if job.backend.tf32 and self.tf32_tflops:
            tflops["fp32"] = self.tf32_tflops
        return self.model_copy(update={"tflops": tflops})

    def peak_flops(self, precision: Precision) -> float:
        """Return the peak operations per second. A precision that the device lacks runs at its lowest rate."""
        lowest_rate = min(self.tflops.values())
        return self.tflops.get(precision, lowest_rate) * 1e12

    def ranks_per_node(self, job: Job) -> int:
        """Return how many of the job's ranks share a node. Ranks beyond a node's devices count as on other nodes."""
        stated_ranks = job.world_size // job.cluster.nodes
        if self.is_memory_shared:
            return stated_ranks
        return min(stated_ranks, self.devices_per_node)

    def fuses_attention(self, precision: str) -> bool:
        """Return whether the device has a fused attention kernel for `precision`."""
        if self.attention_precisions is None:
            return precision in self.tflops
        return precision in self.attention_precisions


def load_hardware_table() -> dict[str, Hardware]:
    """Return every known row by name. Plug-ins' rows replace built-in ones, and the user's rows replace both."""
    table: dict[str, Hardware] = {}
    built_in_first = sorted(backend_specs(), key=lambda spec: not is_built_in(spec.runtime))
    for spec in built_in_first:
        try:
            if spec.hardware:
                table |= _read_rows(spec.hardware, known_rows=table)
        except InputError as error:
            note_once(f"left out the hardware of {spec.name}: {error}")

    for path in os.environ.get(_USER_FILES_VARIABLE, "").split(os.pathsep):
        if path:
            table |= _read_rows(Path(path), known_rows=table)
    return table


def _read_rows(path: Path, *, known_rows: dict[str, Hardware]) -> dict[str, Hardware]:
    """Return the rows of a hardware file, in order. A row may inherit from `known_rows` or from an earlier row."""
    try:
        rows = parse_toml(read_document(path), path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path} cannot be read as a hardware file: {reason}.") from None
    if not rows or not all(isinstance(row, dict) for row in rows.values()):
        raise InputError(f"{path} must contain only a table per device, such as [my-gpu].")

    parsed: dict[str, Hardware] = {}
    for name, row in rows.items():
        parsed[name] = _parse_row(name, row, known_rows=known_rows | parsed, path=path)
    return parsed


def _parse_row(name: str, row: _TomlTable, *, known_rows: dict[str, Hardware], path: Path) -> Hardware:
    """Validate one row of a file. A row with `like` inherits the keys that it omits from that known row."""
    values: _TomlTable = {}
    own_values = dict(row)
    parent = own_values.pop("like", None)
    if parent is not None:
        if str(parent) not in known_rows:
            raise InputError(f"{path}: {name} is like {parent!r}, which is unknown. {suggest(str(parent), known_rows)}")
        values = known_rows[str(parent)].model_dump()
        # Device detection must keep finding the parent, and not a row that is derived from it.
        values["matches"] = ""
    values.update(own_values, name=name)
    if values.get("is_memory_shared"):
        values.setdefault("memory_gib", host_memory().total_bytes / GIB)

    location = f"{path}: [{name}]"
    hardware = validate(Hardware, values, lambda key: location)
    try:
        backend_spec(hardware.platform)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    if not hardware.tflops:
        raise InputError(f"{location}: tflops is empty. Give it a precision, such as {{ bf16 = 100 }}.")
    return hardware


def find_hardware_by_name(name: str, folder: Path = Path()) -> Hardware:
    """Return the row called `name`, ignoring case. A name that ends in .toml gives that file's last row.

    A relative path starts from `folder`.
    """
    table = load_hardware_table()
    if name.lower().endswith(".toml"):
        file_rows = _read_rows(folder / os.path.expanduser(name), known_rows=table)
        return list(file_rows.values())[-1]

    by_lowercase_name = {row_name.lower(): row for row_name, row in table.items()}
    if name.lower() not in by_lowercase_name:
        raise InputError(f"unknown hardware {name!r}. {suggest(name, table)} A file's name must end in .toml.")
    return by_lowercase_name[name.lower()]


def choose_platform_hardware(spec: BackendSpec, named: Hardware | None, job: Job) -> Hardware | None:
    """Return `named`, the row that the job names, if it is of this platform. Otherwise return this machine's row."""
    if named is not None and named.platform == spec.name:
        return named
    return detect_hardware(spec, job)


def detect_hardware(spec: BackendSpec, job: Job | None = None) -> Hardware | None:
    """Return the row of this machine's devices, with `devices_per_node` set to the number that are visible.

    Return None if the machine has no device of the platform, or if the table does not know the device.
    """
    if not spec.is_present():
        return None
    device_names = spec.visible_device_names(_visible_devices_setting(spec, job))
    if not device_names:
        return None

    # The user's rows come last in the table, and take precedence.
    for row in reversed(load_hardware_table().values()):
        if row.platform == spec.name and _matches_device(row, device_names[0]):
            return row.model_copy(update={"devices_per_node": len(device_names)})
    return None


def _matches_device(row: Hardware, device_name: str) -> bool:
    """Return whether the row has words in `matches`, and the device's name contains all of them.

    A word that begins with a letter must not follow another letter: "H200" matches "NVIDIA H200 NVL" but not
    "NVIDIA GH200". A word that begins with a digit may: "910B2" matches "Ascend910B2".
    """
    words = row.matches.split()
    for word in words:
        boundary = "(?<![A-Za-z])" if word[0].isalpha() else ""
        if not re.search(boundary + re.escape(word), device_name):
            return False
    return bool(words)


def _visible_devices_setting(spec: BackendSpec, job: Job | None) -> str | None:
    """Return the value that workers will have for the variable that chooses devices. The job overrides the shell."""
    if spec.visible_devices is None:
        return None
    if job and spec.visible_devices in job.env:
        return job.env[spec.visible_devices]
    if job and job.backend.visible_devices:
        return ",".join(str(device) for device in job.backend.visible_devices)
    return os.environ.get(spec.visible_devices)
