"""The CPU's variables: gloo has few, so most intents are dropped."""

from collections.abc import Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request, Variable
from xbackend.spec.intents import Intents

from ..allocator import allocator_settings

_LOG_LEVELS = {"debug": "INFO", "info": "INFO", "warning": "WARNING", "error": "ERROR"}
_RDMA = [key for key in Intents.model_fields if key.startswith("rdma_")]

#: glibc gives each large tensor fresh pages and returns them when it is freed, so every update faults them all in
#: again. These keep freed memory in the process, as a device's caching allocator does, and in one pool, which
#: gloo's threads share.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_ARENA_MAX": "1"}
#: glibc cannot reuse an aligned block for another of the same size, so a heap that keeps every gathered layer grows
#: to several times the state that was sharded to save memory. This returns each large block as it is freed.
RETURNING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}


class CpuSpec(BackendSpec):
    name = "cpu"
    is_accelerator = False
    runtime = f"{__package__}.runtime:load"
    variables: Mapping[str, Variable] = {"GLOO_SOCKET_IFNAME": Variable("interface")}

    hardware = Path(__file__).with_name("hardware.toml")
    fuses = ("rms_norm", "swiglu", "rotary")
    # Reducing a bucket takes a second buffer, so large ones raise the peak.
    bucket_elements = 4_000_000

    def device_names(self) -> list[str]:
        return ["CPU"]

    def is_present(self) -> bool:
        return True

    def environment(self, request: Request) -> Environment:
        intents, env = request.intents, Environment()
        allocator_settings(intents, self.name, env)
        keeps_memory = (
            not request.transient_state if intents.expandable_segments is None else intents.expandable_segments
        )
        env.variables |= MALLOC if keeps_memory else RETURNING_MALLOC
        if intents.interface and intents.interface.startswith("^"):
            env.drop(intents, "gloo takes exact names, and cannot exclude one", "interface")
        elif intents.interface:
            env.set("GLOO_SOCKET_IFNAME", intents.interface.removeprefix("="))
        if intents.log_level:
            env.set("TORCH_CPP_LOG_LEVEL", _LOG_LEVELS[intents.log_level])
        env.drop(intents, "gloo has no such setting", *_RDMA, "algorithm", "connect_timeout_seconds", "blocking_wait")
        env.drop(intents, "a CPU has no such setting", "visible_devices", "blocking_launch")
        if intents.tf32:
            env.drop(intents, "a CPU computes fp32 in full", "tf32")
        return env


SPEC = CpuSpec()
