"""Ascend's and HCCL's variables, as a script exports them, and what the platform refuses in them."""

import re
from collections.abc import Iterator, Mapping

from xbackend.spec.backend import Variable, device_list, one_of, out_of_range

from ..allocator import problems_of, read_settings, split_settings

#: Numeric intents: the variable, and the values that HCCL accepts in it on Atlas A2 and A3.
NUMERIC = {
    "rdma_traffic_class": ("HCCL_RDMA_TC", range(0, 256, 4)),
    "rdma_service_level": ("HCCL_RDMA_SL", range(8)),
    "rdma_timeout": ("HCCL_RDMA_TIMEOUT", range(5, 21)),
    "rdma_retries": ("HCCL_RDMA_RETRY_CNT", range(1, 8)),
    "rdma_queue_pairs": ("HCCL_RDMA_QPS_PER_CONNECTION", range(1, 33)),
    "connect_timeout_seconds": ("HCCL_CONNECT_TIMEOUT", range(120, 7201)),
}
LOG_LEVELS = {"debug": 0, "info": 1, "warning": 2, "error": 3}
NOT_WITH_EXPANDABLE_SEGMENTS = ("max_split_size_mb", "garbage_collection_threshold")
LOWEST_SIZES_MB = {"max_split_size_mb": 21, "large_segment_size_mb": 11, "segment_size_mb": 20}
LONGEST_AIV_SECONDS = 1091
_ALLOCATOR = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SWITCH = {"0": False, "1": True}
_OTHERS = """
ACLNN_CACHE_LIMIT ASCEND_GLOBAL_EVENT_ENABLE ASCEND_SLOG_PRINT_TO_STDOUT COMBINED_ENABLE CPU_AFFINITY_CONF
HCCL_ASYNC_ERROR_HANDLING HCCL_HOST_SOCKET_PORT_RANGE HCCL_IF_IP HCCL_INTRA_PCIE_ENABLE
HCCL_INTRA_ROCE_ENABLE HCCL_NPU_SOCKET_PORT_RANGE HCCL_OP_EXPANSION_MODE HCCL_OP_RETRY_ENABLE HCCL_WHITELIST_DISABLE
INF_NAN_MODE_ENABLE MULTI_STREAM_MEMORY_REUSE NPU_ASD_ENABLE STREAMS_PER_DEVICE
"""


def _algorithm(text: str) -> Mapping[str, object] | None:
    if "level" not in text:
        raise ValueError('by levels, such as "level0:NA;level1:ring"')
    return {"algorithm": "ring"} if text == "level0:NA;level1:ring" else None


VARIABLES = {
    **{name: Variable() for name in _OTHERS.split()},
    **{name: Variable(key, allowed) for key, (name, allowed) in NUMERIC.items()},
    "ASCEND_RT_VISIBLE_DEVICES": Variable(read=device_list),
    "ASCEND_LAUNCH_BLOCKING": Variable(read=one_of("blocking_launch", _SWITCH)),
    "ASCEND_GLOBAL_LOG_LEVEL": Variable(
        read=one_of("log_level", {str(n): k for k, n in LOG_LEVELS.items()} | {"4": "error"})
    ),
    "PYTORCH_NPU_ALLOC_CONF": Variable(read=read_settings),
    "TASK_QUEUE_ENABLE": Variable(allowed=range(3)),
    "HCCL_SOCKET_IFNAME": Variable("interface"),
    "HCCL_EXEC_TIMEOUT": Variable("timeout_seconds", range(2**31)),
    "HCCL_EVENT_TIMEOUT": Variable(allowed=range(2**31)),
    "HCCL_BUFFSIZE": Variable(allowed=range(1, 2**31)),
    "HCCL_IF_BASE_PORT": Variable(allowed=range(1024, 65521)),
    "HCCL_ALGO": Variable(read=_algorithm),
    "HCCL_DETERMINISTIC": Variable(read=one_of("deterministic", {"true": True, "false": False, "strict": True})),
    "TORCH_HCCL_ASYNC_ERROR_HANDLING": Variable(allowed=range(4), is_managed=True),
    "TORCH_HCCL_BLOCKING_WAIT": Variable(read=one_of("blocking_wait", _SWITCH)),
}


def _number(variables: Mapping[str, str], name: str) -> int:
    return int(text) if (text := variables.get(name, "")).isdecimal() else 0


def longest_wait_seconds(variables: Mapping[str, str]) -> int:
    """How long HCCL may wait before it logs why. torch's watchdog must wait longer, or the cause is lost."""
    # Unless it is set, the wait for an event is 30 s longer than that for a collective. Connecting takes 20 s more.
    return max(_number(variables, f"HCCL_{name}_TIMEOUT") for name in ("EXEC", "CONNECT", "EVENT")) + 30


def variable_problems(variables: Mapping[str, str]) -> Iterator[str]:
    """What torch_npu, CANN or HCCL would refuse."""
    yield from out_of_range(VARIABLES, variables)
    listed = [int(number) for number in re.findall("[0-9]{1,4}", variables.get("ASCEND_RT_VISIBLE_DEVICES", ""))]
    if listed != sorted(listed):
        yield "ASCEND_RT_VISIBLE_DEVICES must be in ascending order, or CANN shows no device at all"
    collective, event = (_number(variables, f"HCCL_{name}_TIMEOUT") for name in ("EXEC", "EVENT"))
    if 0 < event <= collective:
        yield f"HCCL_EVENT_TIMEOUT={event} must be above HCCL_EXEC_TIMEOUT={collective}, or the cause of a hang is lost"
    if variables.get("HCCL_OP_EXPANSION_MODE") == "AIV" and collective > LONGEST_AIV_SECONDS:
        yield f"HCCL_OP_EXPANSION_MODE=AIV allows an HCCL_EXEC_TIMEOUT of at most {LONGEST_AIV_SECONDS}"
    if variables.get("TORCH_TRANSFER_TO_NPU") == "1":
        yield "TORCH_TRANSFER_TO_NPU=1 makes torch.cuda the NPU for the whole process. Unset it"
    if all(name in variables for name in _ALLOCATOR):
        yield f"torch_npu dies when both {' and '.join(_ALLOCATOR)} are set"
    for name in filter(variables.get, _ALLOCATOR):
        settings = split_settings(variables[name])
        yield from (f"{name}: {problem}" for problem in problems_of(settings, "ascend"))
        for key in NOT_WITH_EXPANDABLE_SEGMENTS:
            if key in settings and settings.get("expandable_segments") == "True":
                yield f"{name}: {key} is refused together with expandable_segments"
        for key, lowest in LOWEST_SIZES_MB.items():
            if 0 < _number(settings, key) < lowest:
                yield f"{name}: {key} must be at least {lowest}"
