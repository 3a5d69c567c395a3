"""Describes the CPU platform and chooses its workers' environment variables, without importing torch."""

from collections.abc import Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request, Variable
from xbackend.spec.intents import Intents

from ..allocator import translate_settings

#: The value of TORCH_CPP_LOG_LEVEL for each value of `backend.log_level`.
_LOG_LEVELS = {"debug": "INFO", "info": "INFO", "warning": "WARNING", "error": "ERROR"}
_RDMA_KEYS = [key for key in Intents.model_fields if key.startswith("rdma_")]

#: glibc gives each large tensor fresh pages and returns them when it is freed, so every update faults them all in
#: again. These variables keep freed memory in the process, as a device's caching allocator does, and in one pool,
#: which gloo's threads share.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_ARENA_MAX": "1"}
#: glibc cannot reuse an aligned block for another of the same size, so a heap that keeps every gathered layer grows
#: to several times the state that was sharded to save memory. This variable returns each large block as it is freed.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}


class CpuSpec(BackendSpec):
    """Plain CPUs, which every machine has."""

    name = "cpu"
    is_accelerator = False
    collectives = "gloo"
    runtime = f"{__package__}.runtime:load"
    variables: Mapping[str, Variable] = {"GLOO_SOCKET_IFNAME": Variable(key="interface")}

    hardware = Path(__file__).with_name("hardware.toml")
    fused_kernel_names = ("rms_norm", "swiglu", "rotary")
    # Reducing a gradient bucket allocates a second buffer of its size, so large buckets raise the peak memory.
    bucket_elements = 4_000_000

    def device_names(self) -> list[str]:
        return ["CPU"]

    def is_present(self) -> bool:
        return True

    def environment(self, request: Request) -> Environment:
        """Return the variables for glibc's allocator, gloo and logging, with notes on ignored settings."""
        intents = request.intents
        environment = Environment()
        environment.variables |= _choose_malloc_variables(request)

        # A CPU has no caching allocator. Its settings are still validated, and each gets a note that it is dropped.
        environment.notes += translate_settings(intents, self.name).notes

        if intents.interface and intents.interface.startswith("^"):
            environment.drop(intents, "gloo takes exact names, and cannot exclude one", "interface")
        elif intents.interface:
            environment.set("GLOO_SOCKET_IFNAME", intents.interface.removeprefix("="))
        if intents.log_level:
            environment.set("TORCH_CPP_LOG_LEVEL", _LOG_LEVELS[intents.log_level])

        # `drop` only adds a note, and only for the keys that the job has set.
        network_keys = [*_RDMA_KEYS, "algorithm", "connect_timeout_seconds", "blocking_wait"]
        environment.drop(intents, "gloo has no such setting", *network_keys)
        environment.drop(intents, "a CPU has no such setting", "visible_devices", "blocking_launch")
        if intents.tf32:
            environment.drop(intents, "a CPU computes fp32 in full", "tf32")
        return environment


def _choose_malloc_variables(request: Request) -> dict[str, str]:
    """Return the glibc variables that decide whether freed memory stays in the process.

    `backend.expandable_segments` decides if the job sets it. Otherwise memory is kept, except under
    `request.transient_state`, which means that the engine gathers and frees weights or gradients layer by layer.
    """
    keeps_freed_memory = request.intents.expandable_segments
    if keeps_freed_memory is None:
        keeps_freed_memory = not request.transient_state
    if keeps_freed_memory:
        return _KEEP_FREED_MEMORY
    return _RETURN_FREED_MEMORY


SPEC = CpuSpec()
