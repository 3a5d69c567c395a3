"""The environment variables of CUDA and NCCL: which job key each one corresponds to, and its valid values.

`xb import` uses `VARIABLES` to turn `export NCCL_IB_TC=160` into `backend.rdma_traffic_class = 160`, and `xb doctor`
uses it to check the environment.
"""

from collections.abc import Mapping

from xbackend.spec.backend import Variable, make_choice_parser, parse_visible_devices

from ..allocator import parse_allocator_variable

_BOOLEAN_VALUES = {"0": False, "1": True}
#: The value of `backend.log_level` for each value of NCCL_DEBUG.
_LOG_LEVELS = {"version": None, "warn": "warning", "info": "info", "trace": "debug", "abort": "error"}
#: Known variables that correspond to no job key, and are passed to the workers unchanged.
_PASS_THROUGH_NAMES = (
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_CROSS_NIC",
    "NCCL_CUMEM_ENABLE",
    "NCCL_DEBUG_FILE",
    "NCCL_DEBUG_SUBSYS",
    "NCCL_IB_DISABLE",
    "NCCL_IB_SPLIT_DATA_ON_QPS",
    "NCCL_IGNORE_CPU_AFFINITY",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NET",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_NET_GDR_READ",
    "NCCL_NET_PLUGIN",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SOCKET_NTHREADS",
    "NCCL_SOCKET_RETRY_CNT",
    "NCCL_TIMEOUT",
)


def _make_pass_through_variables() -> dict[str, Variable]:
    """Return an entry for each pass-through variable. Only `*_DISABLE` variables are checked, and must be 0 or 1."""
    variables = {}
    for name in _PASS_THROUGH_NAMES:
        is_switch = name.endswith("_DISABLE")
        variables[name] = Variable(allowed=range(2)) if is_switch else Variable()
    return variables


def _read_adapters(text: str) -> Mapping[str, object]:
    """Parse a value of NCCL_IB_HCA, such as "=mlx5_0,mlx5_1", into `[backend]` keys. A leading "=" is dropped."""
    return {"rdma_adapters": text.removeprefix("=").split(",")}


def _read_algorithm(text: str) -> Mapping[str, object] | None:
    """Parse a value of NCCL_ALGO into `[backend]` keys. Return None if it has no equivalent, like "Tree,Ring"."""
    algorithm = text.lower()
    if algorithm in ("ring", "tree"):
        return {"algorithm": algorithm}
    return None


#: Every known variable, by name. `key` names the `[backend]` key that takes the value unchanged, and `read` parses the
#: value into such keys. `is_managed` marks a variable that the backend sets by itself.
VARIABLES = {
    **_make_pass_through_variables(),
    "CUDA_VISIBLE_DEVICES": Variable(read=parse_visible_devices),
    "CUDA_DEVICE_MAX_CONNECTIONS": Variable(is_managed=True),
    "CUDA_LAUNCH_BLOCKING": Variable(read=make_choice_parser("blocking_launch", _BOOLEAN_VALUES)),
    "NVIDIA_TF32_OVERRIDE": Variable(read=make_choice_parser("tf32", _BOOLEAN_VALUES)),
    "FLAGS_cudnn_deterministic": Variable(read=make_choice_parser("deterministic", _BOOLEAN_VALUES | {"true": True})),
    "PYTORCH_CUDA_ALLOC_CONF": Variable(read=parse_allocator_variable),
    "PYTORCH_ALLOC_CONF": Variable(read=parse_allocator_variable),
    "NCCL_SOCKET_IFNAME": Variable(key="interface"),
    "NCCL_IB_HCA": Variable(read=_read_adapters),
    "NCCL_IB_GID_INDEX": Variable(key="rdma_gid_index", allowed=range(-1, 256)),
    "NCCL_IB_TC": Variable(key="rdma_traffic_class", allowed=range(256)),
    "NCCL_IB_SL": Variable(key="rdma_service_level", allowed=range(16)),
    "NCCL_IB_TIMEOUT": Variable(key="rdma_timeout", allowed=range(32)),
    "NCCL_IB_RETRY_CNT": Variable(key="rdma_retries", allowed=range(8)),
    "NCCL_IB_QPS_PER_CONNECTION": Variable(key="rdma_queue_pairs", allowed=range(1, 129)),
    "NCCL_PXN_DISABLE": Variable(allowed=range(2)),
    "NCCL_ALGO": Variable(read=_read_algorithm),
    "NCCL_DEBUG": Variable(read=make_choice_parser("log_level", _LOG_LEVELS)),
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": Variable(is_managed=True),
    "TORCH_NCCL_BLOCKING_WAIT": Variable(read=make_choice_parser("blocking_wait", _BOOLEAN_VALUES)),
}
