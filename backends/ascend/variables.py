"""The environment variables of Ascend's software stack: which job key each one corresponds to, and its valid values.

For example, `backend.timeout_seconds` corresponds to HCCL_EXEC_TIMEOUT. The launcher uses these tables to set the
variables, and `xb import` uses them to turn a script's `export` lines into job keys.

CANN is Ascend's toolkit, HCCL is its collective library, and torch_npu is its plug-in for torch.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from xbackend.spec.backend import Variable, find_invalid_variables, make_choice_parser, parse_visible_devices

from ..allocator import find_setting_problems, parse_allocator_variable, parse_settings


class NumericVariable(NamedTuple):
    """One of HCCL's variables that takes a number."""

    name: str
    #: The values that HCCL accepts on Atlas A2 and A3.
    allowed: range


#: Maps each numeric key of `[backend]` to the HCCL variable that implements it.
NUMERIC_VARIABLES = {
    "rdma_traffic_class": NumericVariable("HCCL_RDMA_TC", range(0, 256, 4)),
    "rdma_service_level": NumericVariable("HCCL_RDMA_SL", range(8)),
    "rdma_timeout": NumericVariable("HCCL_RDMA_TIMEOUT", range(5, 21)),
    "rdma_retries": NumericVariable("HCCL_RDMA_RETRY_CNT", range(1, 8)),
    "rdma_queue_pairs": NumericVariable("HCCL_RDMA_QPS_PER_CONNECTION", range(1, 33)),
    "connect_timeout_seconds": NumericVariable("HCCL_CONNECT_TIMEOUT", range(120, 7201)),
}
#: The value of ASCEND_GLOBAL_LOG_LEVEL for each value of `backend.log_level`.
LOG_LEVELS = {"debug": 0, "info": 1, "warning": 2, "error": 3}
#: The value of HCCL_ALGO that asks for a ring between servers.
RING_ALGORITHM = "level0:NA;level1:ring"
#: The allocator's settings that torch_npu refuses together with expandable segments.
NOT_WITH_EXPANDABLE_SEGMENTS = ("max_split_size_mb", "garbage_collection_threshold")
#: The lowest value that torch_npu accepts for each of the allocator's sizes.
MIN_SIZES_MB = {"max_split_size_mb": 21, "large_segment_size_mb": 11, "segment_size_mb": 20}
#: The longest HCCL_EXEC_TIMEOUT that HCCL accepts with HCCL_OP_EXPANSION_MODE=AIV.
MAX_AIV_TIMEOUT_SECONDS = 1091

_ALLOCATOR_VARIABLES = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
#: The timeouts that HCCL uses when HCCL_EXEC_TIMEOUT or HCCL_CONNECT_TIMEOUT is not set.
_DEFAULT_TIMEOUT_SECONDS = {"HCCL_EXEC_TIMEOUT": 1836, "HCCL_CONNECT_TIMEOUT": 120}
#: By default HCCL waits 30 s longer for an event than for a collective. Connecting takes 20 s more than its timeout.
_EXTRA_WAIT_SECONDS = 30
_BOOLEAN_VALUES = {"0": False, "1": True}
#: Known variables that correspond to no job key. Their values are passed to the workers unchecked.
_PASS_THROUGH_VARIABLES = (
    "ACLNN_CACHE_LIMIT",
    "ASCEND_GLOBAL_EVENT_ENABLE",
    "ASCEND_SLOG_PRINT_TO_STDOUT",
    "COMBINED_ENABLE",
    "CPU_AFFINITY_CONF",
    "HCCL_ASYNC_ERROR_HANDLING",
    "HCCL_HOST_SOCKET_PORT_RANGE",
    "HCCL_IF_IP",
    "HCCL_INTRA_PCIE_ENABLE",
    "HCCL_INTRA_ROCE_ENABLE",
    "HCCL_NPU_SOCKET_PORT_RANGE",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_OP_RETRY_ENABLE",
    "HCCL_WHITELIST_DISABLE",
    "INF_NAN_MODE_ENABLE",
    "MULTI_STREAM_MEMORY_REUSE",
    "NPU_ASD_ENABLE",
    "STREAMS_PER_DEVICE",
)


def _read_algorithm(text: str) -> Mapping[str, object] | None:
    """Parse a value of HCCL_ALGO into `[backend]` keys. Return None for any valid value but `RING_ALGORITHM`.

    Raises ValueError for a value without levels, such as NCCL's "Ring". The error's text completes the sentence
    "HCCL_ALGO=... must be".
    """
    if "level" not in text:
        raise ValueError(f'by levels, such as "{RING_ALGORITHM}"')
    if text == RING_ALGORITHM:
        return {"algorithm": "ring"}
    return None


# CANN's level 4 turns logging off, to which "error" comes nearest.
_LOG_LEVEL_NAMES = {str(number): name for name, number in LOG_LEVELS.items()} | {"4": "error"}

#: Every known variable, by name. `key` names the `[backend]` key that takes the value unchanged, and `read` parses the
#: value into such keys. `is_managed` marks a variable that the backend sets by itself.
VARIABLES = {
    **{name: Variable() for name in _PASS_THROUGH_VARIABLES},
    **{variable.name: Variable(key=key, allowed=variable.allowed) for key, variable in NUMERIC_VARIABLES.items()},
    "ASCEND_RT_VISIBLE_DEVICES": Variable(read=parse_visible_devices),
    "ASCEND_LAUNCH_BLOCKING": Variable(read=make_choice_parser("blocking_launch", _BOOLEAN_VALUES)),
    "ASCEND_GLOBAL_LOG_LEVEL": Variable(read=make_choice_parser("log_level", _LOG_LEVEL_NAMES)),
    "PYTORCH_NPU_ALLOC_CONF": Variable(read=parse_allocator_variable),
    "TASK_QUEUE_ENABLE": Variable(allowed=range(3)),
    "HCCL_SOCKET_IFNAME": Variable(key="interface"),
    "HCCL_EXEC_TIMEOUT": Variable(key="timeout_seconds", allowed=range(2**31)),
    "HCCL_EVENT_TIMEOUT": Variable(allowed=range(2**31)),
    "HCCL_BUFFSIZE": Variable(allowed=range(1, 2**31)),
    "HCCL_IF_BASE_PORT": Variable(allowed=range(1024, 65521)),
    "HCCL_ALGO": Variable(read=_read_algorithm),
    "HCCL_DETERMINISTIC": Variable(
        read=make_choice_parser("deterministic", {"true": True, "false": False, "strict": True})
    ),
    "TORCH_HCCL_ASYNC_ERROR_HANDLING": Variable(allowed=range(4), is_managed=True),
    "TORCH_HCCL_BLOCKING_WAIT": Variable(read=make_choice_parser("blocking_wait", _BOOLEAN_VALUES)),
}


def _read_whole_number(values: Mapping[str, str], name: str) -> int | None:
    """Return `values[name]` as a number, or None if it is absent or malformed. Other checks report malformed values."""
    text = values.get(name, "")
    return int(text) if text.isdecimal() else None


def longest_wait_seconds(variables: Mapping[str, str]) -> int:
    """Return the longest time after which one of HCCL's own timeouts fires and logs the cause of a hang.

    The process group's timeout must be longer than this, or torch's watchdog ends the process before the cause is
    logged.

    `variables` is a worker's environment. A timeout that is not set there counts with HCCL's default, so an empty
    environment gives 1836 + 30 seconds. HCCL_EXEC_TIMEOUT=0 turns that timeout off. HCCL then has nothing to log for a
    collective, so the value does not lengthen the result, and the watchdog still ends the hang.
    """
    timeouts = []
    for name, default_seconds in _DEFAULT_TIMEOUT_SECONDS.items():
        seconds = _read_whole_number(variables, name)
        timeouts.append(default_seconds if seconds is None else seconds)

    event_seconds = _read_whole_number(variables, "HCCL_EVENT_TIMEOUT")
    if event_seconds is not None:
        timeouts.append(event_seconds)
    return max(timeouts) + _EXTRA_WAIT_SECONDS


def find_variable_problems(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each value, or combination of values, that is invalid or unsafe on Ascend.

    `variables` may be a whole environment, or only the variables that a job sets. Absent variables are not checked.
    """
    yield from find_invalid_variables(VARIABLES, variables)

    listed = variables.get("ASCEND_RT_VISIBLE_DEVICES", "")
    devices = [int(number) for number in re.findall("[0-9]{1,4}", listed)]
    if devices != sorted(devices):
        yield "ASCEND_RT_VISIBLE_DEVICES must be in ascending order, or CANN shows no device at all"

    yield from _find_timeout_problems(variables)
    if variables.get("TORCH_TRANSFER_TO_NPU") == "1":
        yield "TORCH_TRANSFER_TO_NPU=1 makes torch.cuda the NPU for the whole process. Unset it"

    if all(name in variables for name in _ALLOCATOR_VARIABLES):
        yield f"torch_npu dies when both {' and '.join(_ALLOCATOR_VARIABLES)} are set"
    for name in _ALLOCATOR_VARIABLES:
        for problem in _find_allocator_problems(variables.get(name, "")):
            yield f"{name}: {problem}"


def _find_timeout_problems(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each variable that conflicts with HCCL_EXEC_TIMEOUT.

    Nothing is reported if HCCL_EXEC_TIMEOUT is absent, because the backend then sets it from the job.
    """
    exec_seconds = _read_whole_number(variables, "HCCL_EXEC_TIMEOUT")
    if exec_seconds is None:
        return

    event_seconds = _read_whole_number(variables, "HCCL_EVENT_TIMEOUT")
    if event_seconds is not None and 0 < event_seconds <= exec_seconds:
        yield (
            f"HCCL_EVENT_TIMEOUT={event_seconds} must be above HCCL_EXEC_TIMEOUT={exec_seconds}, "
            "or the cause of a hang is lost"
        )
    if variables.get("HCCL_OP_EXPANSION_MODE") == "AIV" and exec_seconds > MAX_AIV_TIMEOUT_SECONDS:
        yield f"HCCL_OP_EXPANSION_MODE=AIV allows an HCCL_EXEC_TIMEOUT of at most {MAX_AIV_TIMEOUT_SECONDS}"


def _find_allocator_problems(text: str) -> Iterator[str]:
    """Yield a message for each setting that torch_npu refuses in a value such as "max_split_size_mb:512"."""
    settings = parse_settings(text)
    yield from find_setting_problems(settings, "ascend")

    if settings.get("expandable_segments") == "True":
        for key in NOT_WITH_EXPANDABLE_SEGMENTS:
            if key in settings:
                yield f"{key} is refused together with expandable_segments"
    for key, lowest in MIN_SIZES_MB.items():
        size_mb = _read_whole_number(settings, key)
        if size_mb is not None and size_mb < lowest:
            yield f"{key} must be at least {lowest}"
