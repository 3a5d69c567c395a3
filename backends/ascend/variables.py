"""Ascend's and HCCL's variables, as a script exports them."""

from xbackend.spec.backend import Variable, device_list, one_of

from ..allocator import read_settings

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
_SWITCH = {"0": False, "1": True}
_OTHERS = """
ACLNN_CACHE_LIMIT ASCEND_GLOBAL_EVENT_ENABLE ASCEND_SLOG_PRINT_TO_STDOUT COMBINED_ENABLE CPU_AFFINITY_CONF
HCCL_ASYNC_ERROR_HANDLING HCCL_EVENT_TIMEOUT HCCL_HOST_SOCKET_PORT_RANGE HCCL_IF_IP HCCL_INTRA_PCIE_ENABLE
HCCL_INTRA_ROCE_ENABLE HCCL_NPU_SOCKET_PORT_RANGE HCCL_OP_EXPANSION_MODE HCCL_OP_RETRY_ENABLE HCCL_WHITELIST_DISABLE
INF_NAN_MODE_ENABLE MULTI_STREAM_MEMORY_REUSE NPU_ASD_ENABLE STREAMS_PER_DEVICE
"""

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
    "HCCL_BUFFSIZE": Variable(allowed=range(1, 2**31)),
    "HCCL_IF_BASE_PORT": Variable(allowed=range(1024, 65521)),
    "HCCL_ALGO": Variable(read=lambda text: {"algorithm": "ring"} if text == "level0:NA;level1:ring" else None),
    "HCCL_DETERMINISTIC": Variable(read=one_of("deterministic", {"false": False, "true": True, "strict": True})),
    "TORCH_HCCL_ASYNC_ERROR_HANDLING": Variable(is_managed=True),
    "TORCH_HCCL_BLOCKING_WAIT": Variable(read=one_of("blocking_wait", _SWITCH)),
}
