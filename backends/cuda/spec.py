"""CUDA's and NCCL's variables."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.diagnosis import Diagnosis

from ..allocator import allocator_settings, format_settings
from ..tools import output_of
from .variables import VARIABLES

#: Intents whose value NCCL takes as it is.
_AS_THEY_ARE = {
    "interface": "NCCL_SOCKET_IFNAME",
    "rdma_gid_index": "NCCL_IB_GID_INDEX",
    "rdma_traffic_class": "NCCL_IB_TC",
    "rdma_service_level": "NCCL_IB_SL",
    "rdma_timeout": "NCCL_IB_TIMEOUT",
    "rdma_retries": "NCCL_IB_RETRY_CNT",
    "rdma_queue_pairs": "NCCL_IB_QPS_PER_CONNECTION",
}
_LOG_LEVELS = {"debug": "TRACE", "info": "INFO", "warning": "WARN", "error": "WARN"}
_RETRY_SLEEP_SECONDS = 0.1


class CudaSpec(BackendSpec):
    name = "cuda"
    known_as = ("gpu", "nvidia")
    runtime = f"{__package__}.runtime:load"
    variables = VARIABLES
    variable_prefixes = ("NCCL_", "TORCH_NCCL_", "CUDA_", "PYTORCH_CUDA_")
    hardware = Path(__file__).with_name("hardware.toml")
    fuses = ("rms_norm",)
    visible_devices = "CUDA_VISIBLE_DEVICES"
    resources: Mapping[str, str] = {"slurm": "gpu", "kubernetes": "nvidia.com/gpu"}

    def is_present(self) -> bool:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")))

    def device_names(self) -> list[str]:
        return output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()

    def visible_device_names(self, listed: str | None) -> list[str]:
        """CUDA also takes the beginning of a GPU's UUID, and the UUID of a MIG instance."""
        if listed is None or not listed.strip().startswith(("GPU-", "MIG-")):
            return super().visible_device_names(listed)
        uuids = output_of("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").splitlines()
        gpus = list(zip(uuids, self.device_names(), strict=False))
        visible = []
        for word in listed.split(","):
            # A MIG instance matches nothing, and rightly: it is only a part of the card that the planner knows.
            matches = [name for uuid, name in gpus if uuid.startswith(word.strip())]
            if len(matches) != 1:
                break
            visible += matches
        return visible

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
        # Only warnings: NCCL goes on with a value that it does not know, and devices may be listed by UUID.
        own = {name: value for name, value in variables.items() if name != self.visible_devices}
        problems = [diagnosis.text for diagnosis in super().diagnose_variables(own)]
        if "PYTORCH_ALLOC_CONF" in variables:
            problems.append("PYTORCH_ALLOC_CONF loses to PYTORCH_CUDA_ALLOC_CONF, which xbackend sets")
        if variables.get("CUDA_LAUNCH_BLOCKING") == "1":
            problems.append("CUDA_LAUNCH_BLOCKING=1 is for debugging, and makes training slow")
        return (Diagnosis("warning", "variables", problem) for problem in problems)

    def environment(self, request: Request) -> Environment:
        intents, env = request.intents, Environment()
        if intents.visible_devices:
            env.set("CUDA_VISIBLE_DEVICES", ",".join(map(str, intents.visible_devices)))
        # Every torch version reads this name. 2.9 silently ignores expandable segments in PYTORCH_ALLOC_CONF.
        settings = {"expandable_segments": "True"} | allocator_settings(intents, self.name, env)
        env.set("PYTORCH_CUDA_ALLOC_CONF", format_settings(settings))
        _network(request, env)
        _timeouts(request, env)
        if request.ordered_launches:
            # One hardware queue keeps a collective ahead of the matmul that it overlaps.
            env.set("CUDA_DEVICE_MAX_CONNECTIONS", 1)
        if intents.deterministic:
            env.set("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            env.variables.setdefault("NCCL_ALGO", "Ring")
        if intents.tf32 is False:
            env.set("NVIDIA_TF32_OVERRIDE", 0)
        if intents.log_level:
            env.set("NCCL_DEBUG", _LOG_LEVELS[intents.log_level])
        if intents.blocking_launch:
            env.set("CUDA_LAUNCH_BLOCKING", 1)
        _review(request, env)
        return env


def _network(request: Request, env: Environment) -> None:
    intents = request.intents
    for key, name in _AS_THEY_ARE.items():
        env.set(name, getattr(intents, key))
    if intents.rdma_adapters:
        adapters = ",".join(intents.rdma_adapters)
        if not adapters.startswith(("=", "^")) and all(re.search(r"_\d+(:\d+)?$", a) for a in intents.rdma_adapters):
            adapters = f"={adapters}"
            env.notes.append(
                f"changed backend.rdma_adapters to {adapters}: without the =, NCCL matches by prefix, "
                "so that mlx5_1 also takes mlx5_10"
            )
        env.set("NCCL_IB_HCA", adapters)
    if intents.algorithm == "ring":
        env.set("NCCL_ALGO", "Ring")
    elif intents.algorithm == "tree":
        env.set("NCCL_ALGO", "Tree,Ring")
        env.notes.append(
            "changed backend.algorithm to Tree,Ring: only all-reduce has a tree, and from 2.24 NCCL fails "
            "where it once fell back to the ring"
        )


def _timeouts(request: Request, env: Environment) -> None:
    intents = request.intents
    env.variables.setdefault("NCCL_IB_TIMEOUT", "20")  # NCCL before 2.23 defaults to a quarter of this wait.
    if intents.connect_timeout_seconds:
        # NCCL sleeps one step longer before each retry, so n retries wait n(n+1)/2 steps.
        steps = intents.connect_timeout_seconds / _RETRY_SLEEP_SECONDS
        env.set("NCCL_SOCKET_RETRY_CNT", math.ceil((math.sqrt(8 * steps + 1) - 1) / 2))
    env.set("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", intents.timeout_seconds)
    if intents.blocking_wait:
        env.set("TORCH_NCCL_BLOCKING_WAIT", 1)
        env.notes.append("backend.blocking_wait turns asynchronous error handling off")
    else:
        env.set("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1)


def _review(request: Request, env: Environment) -> None:
    foreign = [name for name in request.given if name.startswith(("HCCL_", "TORCH_HCCL_", "ASCEND_", "PYTORCH_NPU_"))]
    if foreign:
        env.notes.append(f"{', '.join(foreign)}: no effect on cuda. State the intent in [backend], which is translated")
    if "PYTORCH_ALLOC_CONF" in request.given:
        env.notes.append("PYTORCH_ALLOC_CONF loses to PYTORCH_CUDA_ALLOC_CONF. State its keys in backend.allocator")


SPEC = CudaSpec()
