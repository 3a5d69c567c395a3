"""Translates a job's `[backend]` table into the environment variables of CANN, HCCL and torch_npu.

CANN is Ascend's toolkit, and HCCL is its collective library. The allowed ranges are those of Atlas A2 and A3.
"""

from collections.abc import Iterator, Mapping

from xbackend.spec.backend import Environment, Request
from xbackend.spec.intents import Intents

from ..merging import merge_environments
from .allocator import configure_allocator
from .variables import LOG_LEVELS, MAX_AIV_TIMEOUT_SECONDS, NUMERIC_VARIABLES, RING_ALGORITHM, find_variable_problems

#: HCCL's own default of 120 s is less than a large model takes to load.
_DEFAULT_CONNECT_SECONDS = 600
_CUDA_PREFIXES = ("NCCL_", "TORCH_NCCL_", "PYTORCH_CUDA_", "CUDA_VISIBLE_")


def build_environment(request: Request) -> Environment:
    """Return the workers' variables for a job.

    A setting that Ascend cannot honour is adjusted or dropped, with a note for the user. The variables in the job's
    `[env]` table are never changed, but get a note if they are invalid or have no effect.
    """
    settings = request.intents
    user_variables = request.job_env
    environment = merge_environments(
        _configure_visible_devices(settings),
        configure_allocator(request),
        _configure_network(settings),
        _configure_timeouts(settings, user_variables),
        _configure_debugging(settings),
    )

    for problem in find_variable_problems(user_variables):
        environment.notes.append(f"passed as written, but {problem}")
    all_variables = {**environment.variables, **user_variables}
    environment.notes += find_ineffective_variables(user_variables=user_variables, all_variables=all_variables)
    return environment


def _configure_visible_devices(settings: Intents) -> Environment:
    """Return ASCEND_RT_VISIBLE_DEVICES with the devices in ascending order, and a note if they had to be sorted."""
    environment = Environment()
    if not settings.visible_devices:
        return environment

    ascending = sorted(settings.visible_devices)
    value = ",".join(map(str, ascending))
    environment.set("ASCEND_RT_VISIBLE_DEVICES", value)
    if ascending != settings.visible_devices:
        environment.notes.append(f"changed backend.visible_devices to {value}: CANN takes ascending lists only")
    return environment


def _configure_network(settings: Intents) -> Environment:
    """Return the variables for the network interface, for RDMA and for the collective algorithm."""
    environment = Environment()
    if settings.interface is not None:
        environment.set("HCCL_SOCKET_IFNAME", settings.interface)

    for key, variable in NUMERIC_VARIABLES.items():
        requested = getattr(settings, key)
        if requested is None:
            continue
        value = _round_into_range(key, requested)
        environment.set(variable.name, value)
        if value != requested:
            environment.notes.append(_describe_rounding(key, requested, value))

    # `drop` only adds a note, and only for the keys that the job has set.
    reason = "each NPU has its own RoCE port, set up with hccn_tool"
    environment.drop(settings, reason, "rdma_adapters", "rdma_gid_index")

    if settings.algorithm == "ring":
        environment.set("HCCL_ALGO", RING_ALGORITHM)
        note = f"changed backend.algorithm to {RING_ALGORITHM}: HCCL lets you choose between servers only"
        environment.notes.append(note)
    else:
        environment.drop(settings, "HCCL has no tree", "algorithm")
    return environment


def _round_into_range(key: str, requested: int) -> int:
    """Round the value of the `[backend]` key `key` down to one that HCCL accepts, or up to HCCL's minimum.

    For example, HCCL_RDMA_TC takes multiples of 4, so an `rdma_traffic_class` of 162 becomes 160.
    """
    allowed = NUMERIC_VARIABLES[key].allowed
    if key == "rdma_timeout" and requested == 0:
        return allowed[-1]  # A timeout of 0 means "never", so the longest timeout is the closest match.
    return max((value for value in allowed if value <= requested), default=allowed[0])


def _describe_rounding(key: str, requested: int, value: int) -> str:
    name, allowed = NUMERIC_VARIABLES[key]
    note = f"changed backend.{key} from {requested} to {value}: {name} takes {allowed[0]} to {allowed[-1]}"
    if allowed.step > 1:
        note += f" in multiples of {allowed.step}"
    if key == "rdma_traffic_class":
        note += ". Check that the class matches this site's switches"
    return note


def _configure_timeouts(settings: Intents, user_variables: Mapping[str, str]) -> Environment:
    """Return the variables for how long HCCL waits, and for what torch does after a timeout."""
    environment = Environment()
    if settings.connect_timeout_seconds is None:
        environment.set("HCCL_CONNECT_TIMEOUT", _DEFAULT_CONNECT_SECONDS)

    seconds = settings.timeout_seconds
    if user_variables.get("HCCL_OP_EXPANSION_MODE") == "AIV" and seconds > MAX_AIV_TIMEOUT_SECONDS:
        environment.notes.append(
            f"changed backend.timeout_seconds from {seconds} to {MAX_AIV_TIMEOUT_SECONDS}, "
            "the most that HCCL_OP_EXPANSION_MODE=AIV allows"
        )
        seconds = MAX_AIV_TIMEOUT_SECONDS
    environment.set("HCCL_EXEC_TIMEOUT", seconds)

    if settings.blocking_wait:
        environment.set("TORCH_HCCL_BLOCKING_WAIT", 1)
        environment.notes.append("backend.blocking_wait turns the watchdog and asynchronous error handling off")
    else:
        environment.set("TORCH_HCCL_ASYNC_ERROR_HANDLING", 1)
    return environment


def _configure_debugging(settings: Intents) -> Environment:
    """Return the variables for deterministic results, the log level and blocking kernel launches."""
    environment = Environment()
    if settings.deterministic:
        environment.set("HCCL_DETERMINISTIC", "true")
        environment.set("CLOSE_MATMUL_K_SHIFT", 1)
    if settings.log_level:
        environment.set("ASCEND_GLOBAL_LOG_LEVEL", LOG_LEVELS[settings.log_level])
    if settings.blocking_launch:
        environment.set("ASCEND_LAUNCH_BLOCKING", 1)
    return environment


def find_ineffective_variables(*, user_variables: Mapping[str, str], all_variables: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each variable that is set, but will have no effect.

    `all_variables` has the user's variables together with those that the backend sets.
    """
    cuda_variables = [name for name in user_variables if name.startswith(_CUDA_PREFIXES)]
    if cuda_variables:
        yield f"{', '.join(cuda_variables)}: no effect on ascend. Use the [backend] keys, which work on any platform"
    if "ASCEND_VISIBLE_DEVICES" in user_variables:
        yield "ASCEND_VISIBLE_DEVICES is for the container runtime. Use backend.visible_devices"

    has_blocking_launches = all_variables.get("ASCEND_LAUNCH_BLOCKING") == "1"
    if has_blocking_launches and all_variables.get("TASK_QUEUE_ENABLE", "0") != "0":
        yield "TASK_QUEUE_ENABLE has no effect: blocking launches force the task queue off"

    has_blocking_wait = all_variables.get("TORCH_HCCL_BLOCKING_WAIT") == "1"
    if has_blocking_wait and user_variables.get("TORCH_HCCL_ASYNC_ERROR_HANDLING", "0") != "0":
        yield "TORCH_HCCL_ASYNC_ERROR_HANDLING has no effect: a blocking wait removes the watchdog"

    affinity = user_variables.get("CPU_AFFINITY_CONF", "0")
    if affinity != "0" and "force:1" not in affinity:
        yield "CPU_AFFINITY_CONF is skipped under a cpuset that conflicts with it, unless it has force:1"
