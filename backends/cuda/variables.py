"""What CUDA's and NCCL's environment variables mean when an imported script exports them."""

from collections.abc import Mapping

from xbackend.spec.backend import Variable, device_list, one_of

from ..allocator import intents_from_variable

_SWITCH = {"0": False, "1": True}
#: The value of `backend.log_level` for each value of NCCL_DEBUG.
_LOG_LEVELS = {"version": None, "warn": "warning", "info": "info", "trace": "debug", "abort": "error"}
#: NCCL's variables that no intent stands for, without the prefix NCCL_. They are passed on as written.
_PASSED_ON = """
ASYNC_ERROR_HANDLING BUFFSIZE COLLNET_ENABLE CROSS_NIC CUMEM_ENABLE DEBUG_FILE DEBUG_SUBSYS IB_DISABLE
IB_SPLIT_DATA_ON_QPS IGNORE_CPU_AFFINITY MAX_NCHANNELS MIN_NCHANNELS NET NET_GDR_LEVEL NET_GDR_READ NET_PLUGIN
NVLS_ENABLE P2P_DISABLE P2P_LEVEL P2P_NET_CHUNKSIZE PROTO SHM_DISABLE SOCKET_FAMILY SOCKET_NTHREADS
SOCKET_RETRY_CNT TIMEOUT
"""


def _passed_on_variables() -> dict[str, Variable]:
    variables = {}
    for name in _PASSED_ON.split():
        is_switch = name.endswith("_DISABLE")
        variables[f"NCCL_{name}"] = Variable(allowed=range(2)) if is_switch else Variable()
    return variables


def _read_adapters(text: str) -> Mapping[str, object]:
    """Return the intent that a value of NCCL_IB_HCA states. A leading = only asks for exact names."""
    return {"rdma_adapters": text.removeprefix("=").split(",")}


def _read_algorithm(text: str) -> Mapping[str, object] | None:
    """Return the intent that a value of NCCL_ALGO states, or None if no intent can say it."""
    algorithm = text.lower()
    if algorithm in ("ring", "tree"):
        return {"algorithm": algorithm}
    return None


VARIABLES = {
    **_passed_on_variables(),
    "CUDA_VISIBLE_DEVICES": Variable(read=device_list),
    "CUDA_DEVICE_MAX_CONNECTIONS": Variable(is_managed=True),
    "CUDA_LAUNCH_BLOCKING": Variable(read=one_of("blocking_launch", _SWITCH)),
    "NVIDIA_TF32_OVERRIDE": Variable(read=one_of("tf32", _SWITCH)),
    "FLAGS_cudnn_deterministic": Variable(read=one_of("deterministic", _SWITCH | {"true": True})),
    "PYTORCH_CUDA_ALLOC_CONF": Variable(read=intents_from_variable),
    "PYTORCH_ALLOC_CONF": Variable(read=intents_from_variable),
    "NCCL_SOCKET_IFNAME": Variable("interface"),
    "NCCL_IB_HCA": Variable(read=_read_adapters),
    "NCCL_IB_GID_INDEX": Variable("rdma_gid_index", range(-1, 256)),
    "NCCL_IB_TC": Variable("rdma_traffic_class", range(256)),
    "NCCL_IB_SL": Variable("rdma_service_level", range(16)),
    "NCCL_IB_TIMEOUT": Variable("rdma_timeout", range(32)),
    "NCCL_IB_RETRY_CNT": Variable("rdma_retries", range(8)),
    "NCCL_IB_QPS_PER_CONNECTION": Variable("rdma_queue_pairs", range(1, 129)),
    "NCCL_PXN_DISABLE": Variable(allowed=range(2)),
    "NCCL_ALGO": Variable(read=_read_algorithm),
    "NCCL_DEBUG": Variable(read=one_of("log_level", _LOG_LEVELS)),
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": Variable(is_managed=True),
    "TORCH_NCCL_BLOCKING_WAIT": Variable(read=one_of("blocking_wait", _SWITCH)),
}
