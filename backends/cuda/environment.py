"""Translates a job's `[backend]` table into the environment variables of CUDA, NCCL and torch's allocator."""

import math
import re
from collections.abc import Iterator, Mapping

from xbackend.spec.backend import Environment, Request
from xbackend.spec.intents import Intents

from ..allocator import format_settings, translate_settings
from ..merging import merge_environments

#: The `[backend]` keys whose value NCCL takes unchanged, each with its variable.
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
_ASCEND_PREFIXES = ("HCCL_", "TORCH_HCCL_", "ASCEND_", "PYTORCH_NPU_")
#: Matches the end of an adapter's full name, such as "mlx5_1" or "mlx5_1:1", but not a prefix such as "mlx5".
_FULL_ADAPTER_NAME = re.compile(r"_\d+(:\d+)?$")


def build_environment(request: Request) -> Environment:
    """Return the workers' variables for a job, with a note for each setting that had to change or has no effect."""
    settings = request.intents
    environment = merge_environments(
        _configure_visible_devices(settings),
        _configure_allocator(settings),
        _configure_network(settings),
        _configure_timeouts(settings),
        _configure_kernels(request),
    )
    environment.notes += _find_ineffective_variables(request.job_env)
    return environment


def _configure_visible_devices(settings: Intents) -> Environment:
    environment = Environment()
    if settings.visible_devices:
        environment.set("CUDA_VISIBLE_DEVICES", ",".join(map(str, settings.visible_devices)))
    return environment


def _configure_allocator(settings: Intents) -> Environment:
    """Return the allocator's variable. Expandable segments are on unless the job turns them off."""
    translated = translate_settings(settings, "cuda")
    value = format_settings({"expandable_segments": "True"} | translated.settings)
    # Every version of torch reads this name. torch 2.9 silently ignores expandable segments in PYTORCH_ALLOC_CONF.
    return Environment(variables={"PYTORCH_CUDA_ALLOC_CONF": value}, notes=translated.notes)


def _configure_network(settings: Intents) -> Environment:
    """Return the variables for the network interface, for RDMA and for the collective algorithm."""
    environment = Environment()
    for key, variable in _NETWORK_VARIABLES.items():
        value = getattr(settings, key)
        if value is not None:
            environment.set(variable, value)

    if settings.rdma_adapters:
        adapters = ",".join(settings.rdma_adapters)
        if _needs_exact_match_prefix(settings.rdma_adapters):
            adapters = f"={adapters}"
            environment.notes.append(
                f"changed backend.rdma_adapters to {adapters}: without the =, NCCL matches by prefix, "
                "so that mlx5_1 also takes mlx5_10"
            )
        environment.set("NCCL_IB_HCA", adapters)

    if settings.algorithm == "ring":
        environment.set("NCCL_ALGO", "Ring")
    elif settings.algorithm == "tree":
        environment.set("NCCL_ALGO", "Tree,Ring")
        environment.notes.append(
            "changed backend.algorithm to Tree,Ring: only all-reduce has a tree, and from 2.24 NCCL fails "
            "where it once fell back to the ring"
        )
    return environment


def _needs_exact_match_prefix(adapters: list[str]) -> bool:
    """Return whether all the names are full adapter names, and the list has neither of NCCL's prefixes "=" and "^"."""
    if adapters[0].startswith(("=", "^")):
        return False
    return all(_FULL_ADAPTER_NAME.search(adapter) for adapter in adapters)


def _configure_timeouts(settings: Intents) -> Environment:
    """Return the variables for how long NCCL waits, and for what torch does after a timeout."""
    environment = Environment()
    if settings.rdma_timeout is None:
        # NCCL before 2.23 defaults to a quarter of this wait.
        environment.set("NCCL_IB_TIMEOUT", 20)
    if settings.connect_timeout_seconds:
        environment.set("NCCL_SOCKET_RETRY_CNT", _count_retries(settings.connect_timeout_seconds))
    environment.set("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", settings.timeout_seconds)

    if settings.blocking_wait:
        environment.set("TORCH_NCCL_BLOCKING_WAIT", 1)
        environment.notes.append("backend.blocking_wait turns asynchronous error handling off")
    else:
        environment.set("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1)
    return environment


def _count_retries(seconds: float) -> int:
    """Return how many times NCCL must retry a connection to wait at least this long."""
    # NCCL sleeps one step longer before each retry, so n retries wait n(n+1)/2 steps. This solves for n.
    steps = seconds / _RETRY_SLEEP_SECONDS
    return math.ceil((math.sqrt(8 * steps + 1) - 1) / 2)


def _configure_kernels(request: Request) -> Environment:
    """Return the variables for the launch order of kernels, determinism, TF32 and debugging."""
    settings = request.intents
    environment = Environment()
    if request.ordered_launches:
        # With a single hardware queue, a collective starts before the matmul that it is meant to overlap with.
        environment.set("CUDA_DEVICE_MAX_CONNECTIONS", 1)
    if settings.deterministic:
        environment.set("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if settings.algorithm is None:
            environment.set("NCCL_ALGO", "Ring")
    if settings.tf32 is False:
        environment.set("NVIDIA_TF32_OVERRIDE", 0)
    if settings.log_level:
        environment.set("NCCL_DEBUG", _LOG_LEVELS[settings.log_level])
    if settings.blocking_launch:
        environment.set("CUDA_LAUNCH_BLOCKING", 1)
    return environment


def _find_ineffective_variables(user_variables: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for the variables in the job's `[env]` table that will have no effect on CUDA."""
    ascend_variables = [name for name in user_variables if name.startswith(_ASCEND_PREFIXES)]
    if ascend_variables:
        yield f"{', '.join(ascend_variables)}: no effect on cuda. Use the [backend] keys, which work on any platform"
    if "PYTORCH_ALLOC_CONF" in user_variables:
        yield "PYTORCH_ALLOC_CONF is overridden by PYTORCH_CUDA_ALLOC_CONF. Move its settings to backend.allocator"
