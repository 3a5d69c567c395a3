"""The torch-free half of the CUDA backend: it detects GPUs, and chooses the workers' environment variables.

The launcher calls `CudaSpec.environment` with a `Request`, which has these inputs:

- `request.intents` is the job's `[backend]` table. An *intent* is one of its platform-neutral keys, such as
  `timeout_seconds`.
- `request.given` has the variables that the user sets directly. They override what is chosen here.
- `request.ordered_launches` is true if the engine needs kernels to start in the order in which they were queued.

The result is an `Environment`: the variables to set, and `notes` that tell the user which intents were changed.
`Environment.set` ignores a value of None.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents

from ..allocator import format_settings, settings_from_intents
from ..tools import tool_output
from .variables import VARIABLES

#: The intents whose value NCCL takes unchanged, each with its variable.
_NETWORK_VARIABLES = {
    "interface": "NCCL_SOCKET_IFNAME",
    "rdma_gid_index": "NCCL_IB_GID_INDEX",
    "rdma_traffic_class": "NCCL_IB_TC",
    "rdma_service_level": "NCCL_IB_SL",
    "rdma_timeout": "NCCL_IB_TIMEOUT",
    "rdma_retries": "NCCL_IB_RETRY_CNT",
    "rdma_queue_pairs": "NCCL_IB_QPS_PER_CONNECTION",
}
#: The value of NCCL_DEBUG for each value of `backend.log_level`.
_LOG_LEVELS = {"debug": "TRACE", "info": "INFO", "warning": "WARN", "error": "WARN"}
_RETRY_SLEEP_SECONDS = 0.1
#: One of these files exists wherever NVIDIA's driver is loaded: the first on Linux, and the second under WSL.
_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")
_ASCEND_PREFIXES = ("HCCL_", "TORCH_HCCL_", "ASCEND_", "PYTORCH_NPU_")


class CudaSpec(BackendSpec):
    """NVIDIA GPUs, over NCCL."""

    name = "cuda"
    known_as = ("gpu", "nvidia")
    collectives = "nccl"
    runtime = f"{__package__}.runtime:load"
    variables = VARIABLES
    variable_prefixes = ("NCCL_", "TORCH_NCCL_", "CUDA_", "PYTORCH_CUDA_")
    hardware = Path(__file__).with_name("hardware.toml")
    fuses = ("rms_norm",)
    visible_devices = "CUDA_VISIBLE_DEVICES"
    resources: Mapping[str, str] = {"slurm": "gpu", "kubernetes": "nvidia.com/gpu"}

    def is_present(self) -> bool:
        """Return whether NVIDIA's driver is loaded, and CUDA_VISIBLE_DEVICES does not hide every GPU."""
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return False
        return any(os.path.exists(file) for file in _DRIVER_FILES)

    def device_names(self) -> list[str]:
        return _query_gpus("name")

    def visible_device_names(self, listed: str | None) -> list[str]:
        """Return the names of the GPUs that are visible when CUDA_VISIBLE_DEVICES is `listed` (None if it is unset).

        Entries are indices ("0,1") or UUID prefixes ("GPU-8f6a"). The list ends at the first entry that does not
        identify exactly one GPU, which includes a MIG instance.
        """
        if listed is None or not listed.strip().startswith(("GPU-", "MIG-")):
            return super().visible_device_names(listed)

        name_by_uuid = dict(zip(_query_gpus("uuid"), self.device_names(), strict=False))
        visible = []
        for word in listed.split(","):
            # A MIG instance matches nothing, and rightly: it is only a part of the card that the planner knows.
            matches = [name for uuid, name in name_by_uuid.items() if uuid.startswith(word.strip())]
            if len(matches) != 1:
                break
            visible.append(matches[0])
        return visible

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
        """For `xb doctor`, yield a warning for each variable that is invalid, has no effect, or slows training."""
        # The list of devices is not checked, because it may give UUIDs.
        checked = {name: value for name, value in variables.items() if name != self.visible_devices}
        problems = [diagnosis.text for diagnosis in super().diagnose_variables(checked)]
        if "PYTORCH_ALLOC_CONF" in variables:
            problems.append("PYTORCH_ALLOC_CONF loses to PYTORCH_CUDA_ALLOC_CONF, which xbackend sets")
        if variables.get("CUDA_LAUNCH_BLOCKING") == "1":
            problems.append("CUDA_LAUNCH_BLOCKING=1 is for debugging, and makes training slow")

        # None of these is an error, because NCCL goes on with a value that it does not know.
        for problem in problems:
            yield Diagnosis("warning", "variables", problem)

    def environment(self, request: Request) -> Environment:
        """Translate the job's intents into the variables of CUDA, NCCL and torch's allocator."""
        intents = request.intents
        environment = Environment()
        if intents.visible_devices:
            environment.set("CUDA_VISIBLE_DEVICES", ",".join(map(str, intents.visible_devices)))

        settings = {"expandable_segments": "True"} | settings_from_intents(intents, self.name, environment)
        # Every version of torch reads this name. torch 2.9 silently ignores expandable segments in PYTORCH_ALLOC_CONF.
        environment.set("PYTORCH_CUDA_ALLOC_CONF", format_settings(settings))

        _set_network(intents, environment)
        _set_timeouts(intents, environment)
        if request.ordered_launches:
            # A single hardware queue keeps a collective ahead of the matmul that it overlaps.
            environment.set("CUDA_DEVICE_MAX_CONNECTIONS", 1)
        if intents.deterministic:
            environment.set("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            environment.variables.setdefault("NCCL_ALGO", "Ring")
        if intents.tf32 is False:
            environment.set("NVIDIA_TF32_OVERRIDE", 0)
        if intents.log_level:
            environment.set("NCCL_DEBUG", _LOG_LEVELS[intents.log_level])
        if intents.blocking_launch:
            environment.set("CUDA_LAUNCH_BLOCKING", 1)

        environment.notes += _ineffective_variables(request.given)
        return environment


def _query_gpus(field: str) -> list[str]:
    """Return one of nvidia-smi's fields for every GPU, or nothing if the tool is missing."""
    return tool_output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()


def _set_network(intents: Intents, environment: Environment) -> None:
    """Set the variables for the network interface, for RDMA and for the collective algorithm."""
    for key, variable in _NETWORK_VARIABLES.items():
        environment.set(variable, getattr(intents, key))
    if intents.rdma_adapters:
        _set_adapters(intents.rdma_adapters, environment)

    if intents.algorithm == "ring":
        environment.set("NCCL_ALGO", "Ring")
    elif intents.algorithm == "tree":
        environment.set("NCCL_ALGO", "Tree,Ring")
        environment.notes.append(
            "changed backend.algorithm to Tree,Ring: only all-reduce has a tree, and from 2.24 NCCL fails "
            "where it once fell back to the ring"
        )


def _set_adapters(adapters: list[str], environment: Environment) -> None:
    """Set NCCL_IB_HCA. Full names, such as mlx5_1 or mlx5_1:1, are marked to match exactly."""
    value = ",".join(adapters)
    has_marker = value.startswith(("=", "^"))
    are_full_names = all(re.search(r"_\d+(:\d+)?$", adapter) for adapter in adapters)
    if are_full_names and not has_marker:
        value = f"={value}"
        environment.notes.append(
            f"changed backend.rdma_adapters to {value}: without the =, NCCL matches by prefix, "
            "so that mlx5_1 also takes mlx5_10"
        )
    environment.set("NCCL_IB_HCA", value)


def _set_timeouts(intents: Intents, environment: Environment) -> None:
    """Set how long NCCL waits, and what torch does when the wait runs out."""
    # NCCL before 2.23 defaults to a quarter of this wait.
    environment.variables.setdefault("NCCL_IB_TIMEOUT", "20")
    if intents.connect_timeout_seconds:
        environment.set("NCCL_SOCKET_RETRY_CNT", _retries_to_wait(intents.connect_timeout_seconds))
    environment.set("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", intents.timeout_seconds)

    if intents.blocking_wait:
        environment.set("TORCH_NCCL_BLOCKING_WAIT", 1)
        environment.notes.append("backend.blocking_wait turns asynchronous error handling off")
    else:
        environment.set("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1)


def _retries_to_wait(seconds: float) -> int:
    """Return how many times NCCL must retry a connection to wait at least this long."""
    # NCCL sleeps one step longer before each retry, so n retries wait n(n+1)/2 steps. This solves for n.
    steps = seconds / _RETRY_SLEEP_SECONDS
    return math.ceil((math.sqrt(8 * steps + 1) - 1) / 2)


def _ineffective_variables(given: Mapping[str, str]) -> Iterator[str]:
    """Describe the variables that the job passes on as written, but that will have no effect."""
    foreign = [name for name in given if name.startswith(_ASCEND_PREFIXES)]
    if foreign:
        yield f"{', '.join(foreign)}: no effect on cuda. State the intent in [backend], which is translated"
    if "PYTORCH_ALLOC_CONF" in given:
        yield "PYTORCH_ALLOC_CONF loses to PYTORCH_CUDA_ALLOC_CONF. State its keys in backend.allocator"


SPEC = CudaSpec()
