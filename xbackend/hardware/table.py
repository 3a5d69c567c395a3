"""The table of devices: each backend's own rows, the user's over them, and which row this machine is."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from xbackend.errors import InputError, suggest
from xbackend.files.documents import parse_toml, read_document
from xbackend.hardware.host_memory import host_memory
from xbackend.job.problems import validate
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import backend_spec, backend_specs, is_built_in, note_once
from xbackend.spec.table import Count, NonNegative, Positive, Table, Text

GIB = 2**30
USER_TABLE = "XB_HARDWARE"
Precision = Literal["fp32", "bf16", "fp16"]
_Reached = Annotated[float, Field(gt=0, le=1)]


class Hardware(Table):
    """Rates are per device, and those of links per direction. docs/planning.md explains each key."""

    name: Text
    platform: Text
    source: str = ""
    matches: str = ""
    memory_gib: Positive
    is_memory_shared: bool = False
    reserved_gib: NonNegative = 0.0
    communicator_mib: NonNegative = 0.0
    tflops: dict[Precision, Positive]
    tf32_tflops: NonNegative = 0.0
    matmul_share: _Reached = 0.8
    attention_share: _Reached = 0.55
    attention_kernel: Text = "fused attention"
    attention_precisions: list[Precision] | None = None
    attention_drops_out: bool = True
    memory_gbps: Positive
    launch_microseconds: NonNegative = 8.0
    devices_per_node: Count = 8
    topology: Literal["switch", "mesh"] = "switch"
    link_gbps: Positive
    network_gbps: Positive = 25.0
    host_gbps: Positive = 25.0

    def set_for(self, job: Job) -> "Hardware":
        """With TF32's rate for fp32, where the job turns it on."""
        tflops = self.tflops | ({"fp32": self.tf32_tflops} if job.backend.tf32 and self.tf32_tflops else {})
        return self.model_copy(update={"tflops": tflops})

    def peak_flops(self, precision: Precision) -> float:
        """A precision that the device lacks runs at its lowest rate."""
        return self.tflops.get(precision, min(self.tflops.values())) * 1e12

    def ranks_per_node(self, job: Job) -> int:
        """More devices than a node has are taken to be on several."""
        stated = job.world_size // job.cluster.nodes
        return stated if self.is_memory_shared else min(stated, self.devices_per_node)

    def fuses_attention(self, precision: str) -> bool:
        return precision in (self.attention_precisions or self.tflops)


def hardware_table(extra: Path | None = None) -> dict[str, Hardware]:
    table: dict[str, Hardware] = {}
    for spec in sorted(backend_specs(), key=lambda spec: not is_built_in(spec.runtime)):
        try:
            if spec.hardware:
                _read(spec.hardware, table)
        except InputError as error:
            note_once(f"left out the hardware of {spec.name}: {error}")
    users = os.environ.get(USER_TABLE, "").split(os.pathsep)
    for path in filter(None, (*users, extra)):
        _read(Path(path), table)
    return table


def _read(path: Path, table: dict[str, Hardware]) -> list[str]:
    """Adds its rows to `table`, and returns their names."""
    try:
        rows = parse_toml(read_document(path), path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is no table of hardware: {getattr(error, 'strerror', error)}.") from None
    if not rows or not all(isinstance(row, dict) for row in rows.values()):
        raise InputError(f"{path} must hold a table per device, such as [my-gpu], and nothing else.")
    for name, row in rows.items():
        if (like := row.pop("like", None)) is not None and str(like) not in table:
            raise InputError(f"{path}: {name} is like {like!r}, which is unknown. {suggest(str(like), table)}")
        values = (table[like].model_dump() | {"matches": ""} if like else {}) | row | {"name": name}
        if values.get("is_memory_shared"):
            values.setdefault("memory_gib", host_memory().total_bytes / GIB)
        table[name] = validate(Hardware, values, lambda key, name=name: f"{path}: [{name}]")  # type: ignore[misc]
        try:
            backend_spec(table[name].platform)
        except InputError as error:
            raise InputError(f"{path}: [{name}]: {error}") from None
        if not table[name].tflops:
            raise InputError(f"{path}: [{name}]: tflops is empty. Give it a precision, such as {{ bf16 = 100 }}.")
    return list(rows)


def named_hardware(name: str, folder: Path = Path()) -> Hardware:
    """A row's name, or a file, of which it is the last row."""
    table = hardware_table()
    if name.lower().endswith(".toml"):
        return table[_read(folder / os.path.expanduser(name), table)[-1]]
    if name.lower() not in (by_lower := {key.lower(): row for key, row in table.items()}):
        raise InputError(f"unknown hardware {name!r}. {suggest(name, table)} A file's name must end in .toml.")
    return by_lower[name.lower()]


def hardware_on(spec: BackendSpec, named: Hardware | None, job: Job) -> Hardware | None:
    """The row that a job names, if it is of this platform. Otherwise this machine's."""
    return named if named and named.platform == spec.name else present_hardware(spec, job)


def present_hardware(spec: BackendSpec, job: Job | None = None) -> Hardware | None:
    """This machine's row, with as many devices as are visible. None if there are none, or the table lacks them."""
    if not spec.is_present():
        return None
    names = spec.visible_device_names(_listed_devices(spec, job))
    for row in reversed(hardware_table().values()) if names else ():
        if row.platform == spec.name and row.matches and all(word in names[0] for word in row.matches.split()):
            return row.model_copy(update={"devices_per_node": len(names)})
    return None


def _listed_devices(spec: BackendSpec, job: Job | None) -> str | None:
    """The value that the workers will have for the variable that chooses devices. The job beats the shell."""
    if spec.visible_devices is None:
        return None
    if job and spec.visible_devices in job.env:
        return job.env[spec.visible_devices]
    if job and job.backend.visible_devices:
        return ",".join(map(str, job.backend.visible_devices))
    return os.environ.get(spec.visible_devices)
