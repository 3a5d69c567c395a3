"""The schema of the job file's `[backend]` table: vendor-neutral platform settings, called "intents".

Each backend translates them to its own environment variables, such as `log_level` to `NCCL_DEBUG` on CUDA.
"""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from xbackend.spec.table import NonEmptyStr, NonNegativeInt, PositiveInt, Table, setting

_DAY_SECONDS = 24 * 60 * 60


class Intents(Table):
    """The `[backend]` table. None leaves a setting to the backend."""

    visible_devices: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = setting(
        None, "The run uses only the devices with these numbers.", if_absent="all"
    )
    threads: PositiveInt | None = setting(
        None, "Each worker computes with this many CPU threads.", if_absent="its share of the cores"
    )
    expandable_segments: bool | None = setting(
        None,
        "The allocator grows its segments of memory, which keeps them from fragmenting.",
        if_absent="the platform's",
    )
    allocator: dict[str, bool | int | float | NonEmptyStr] = setting(
        {}, "The platform's allocator gets these further settings, such as `{ max_split_size_mb = 512 }`."
    )
    interface: NonEmptyStr | None = setting(None, "Collectives use the network interface of this name.")
    rdma_adapters: Annotated[list[NonEmptyStr], Field(min_length=1, max_length=32)] | None = setting(
        None, "Collectives use the RDMA adapters with exactly these names."
    )
    rdma_gid_index: NonNegativeInt | None = setting(
        None, "RDMA uses this index of the adapter's table of global identifiers."
    )
    rdma_traffic_class: Annotated[int, Field(ge=0, le=255)] | None = setting(
        None, "RDMA packets have this traffic class."
    )
    rdma_service_level: Annotated[int, Field(ge=0, le=15)] | None = setting(
        None, "RDMA packets have this service level."
    )
    rdma_timeout: Annotated[int, Field(ge=0, le=31)] | None = setting(
        None, "RDMA waits this long for an answer, as an exponent of 2."
    )
    rdma_retries: Annotated[int, Field(ge=0, le=7)] | None = setting(
        None, "RDMA sends a packet again up to this many times."
    )
    rdma_queue_pairs: Annotated[int, Field(ge=1, le=128)] | None = setting(
        None, "Each connection has this many RDMA queue pairs."
    )
    algorithm: Literal["ring", "tree"] | None = setting(
        None, 'Collectives use the `"ring"` or the `"tree"` algorithm.', if_absent="the platform's"
    )
    timeout_seconds: Annotated[int, Field(ge=1, le=30 * _DAY_SECONDS)] = setting(
        1800, "A collective that takes longer than this fails."
    )
    connect_timeout_seconds: Annotated[int, Field(ge=1, le=_DAY_SECONDS)] | None = setting(
        None, "The ranks may take this long to connect to each other.", if_absent="the platform's"
    )
    deterministic: bool = setting(False, "With true, only deterministic algorithms are used.")
    tf32: bool | None = setting(
        None,
        "With true, fp32 products and convolutions may use the device's faster, less precise format.",
        if_absent="false",
    )
    fused_kernels: bool = setting(True, "The platform's fused kernels are used where it has them.")
    log_level: Literal["debug", "info", "warning", "error"] | None = setting(
        None, 'The platform\'s libraries log at the level `"debug"`, `"info"`, `"warning"` or `"error"`.'
    )
    blocking_launch: bool = setting(
        False, "With true, each kernel finishes before the next is launched, so that an error shows where it arose."
    )
    blocking_wait: bool = setting(False, "With true, the host blocks while it waits for a collective.")

    @field_validator("visible_devices")
    @classmethod
    def _reject_duplicate_devices(cls, devices: list[int] | None) -> list[int] | None:
        if devices and len(set(devices)) < len(devices):
            raise ValueError("names a device twice. List each one once")
        return devices
