"""What a job wants of its platform, in no vendor's words: the `[backend]` table."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from xbackend.spec.table import Count, Natural, Table, Text


class Intents(Table):
    """None leaves a setting to the backend. docs/backends.md shows what each becomes."""

    visible_devices: Annotated[list[Natural], Field(min_length=1)] | None = None
    threads: Count | None = None

    expandable_segments: bool | None = None
    allocator: dict[str, bool | int | float | Text] = Field(default_factory=dict)

    interface: Text | None = None
    rdma_adapters: Annotated[list[Text], Field(min_length=1, max_length=32)] | None = None
    rdma_gid_index: Natural | None = None
    rdma_traffic_class: Annotated[int, Field(ge=0, le=255)] | None = None
    rdma_service_level: Annotated[int, Field(ge=0, le=15)] | None = None
    rdma_timeout: Annotated[int, Field(ge=0, le=31)] | None = None
    rdma_retries: Annotated[int, Field(ge=0, le=7)] | None = None
    rdma_queue_pairs: Annotated[int, Field(ge=1, le=128)] | None = None
    algorithm: Literal["ring", "tree"] | None = None

    timeout_seconds: Annotated[int, Field(ge=1, le=30 * 86400)] = 1800
    connect_timeout_seconds: Annotated[int, Field(ge=1, le=86400)] | None = None

    deterministic: bool = False
    tf32: bool | None = None
    fused_kernels: bool = True

    log_level: Literal["debug", "info", "warning", "error"] | None = None
    blocking_launch: bool = False
    blocking_wait: bool = False

    @field_validator("visible_devices")
    @classmethod
    def _each_device_once(cls, devices: list[int] | None) -> list[int] | None:
        if devices and len(set(devices)) < len(devices):
            raise ValueError("names a device twice. List each one once")
        return devices
