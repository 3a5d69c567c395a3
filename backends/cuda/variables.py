"""CUDA's and NCCL's variables, as a script exports them."""

from xbackend.spec.backend import Variable, device_list, one_of

from ..allocator import read_settings

_LEVELS = {"version": None, "warn": "warning", "info": "info", "trace": "debug", "abort": "error"}
_OTHERS = """
ASYNC_ERROR_HANDLING BUFFSIZE COLLNET_ENABLE CROSS_NIC CUMEM_ENABLE DEBUG_FILE DEBUG_SUBSYS IB_DISABLE
IB_SPLIT_DATA_ON_QPS IGNORE_CPU_AFFINITY MAX_NCHANNELS MIN_NCHANNELS NET NET_GDR_LEVEL NET_GDR_READ NET_PLUGIN
NVLS_ENABLE P2P_DISABLE P2P_LEVEL P2P_NET_CHUNKSIZE PROTO SHM_DISABLE SOCKET_FAMILY SOCKET_NTHREADS
SOCKET_RETRY_CNT TIMEOUT
"""

VARIABLES = {
    **{f"NCCL_{name}": Variable(allowed=range(2) if name.endswith("_DISABLE") else None) for name in _OTHERS.split()},
    "CUDA_VISIBLE_DEVICES": Variable(read=device_list),
    "CUDA_DEVICE_MAX_CONNECTIONS": Variable(is_managed=True),
    "CUDA_LAUNCH_BLOCKING": Variable(read=one_of("blocking_launch", {"0": False, "1": True})),
    "NVIDIA_TF32_OVERRIDE": Variable(read=one_of("tf32", {"0": False, "1": True})),
    "FLAGS_cudnn_deterministic": Variable(read=one_of("deterministic", {"0": False, "1": True, "true": True})),
    "PYTORCH_CUDA_ALLOC_CONF": Variable(read=read_settings),
    "PYTORCH_ALLOC_CONF": Variable(read=read_settings),
    "NCCL_SOCKET_IFNAME": Variable("interface"),
    "NCCL_IB_HCA": Variable(read=lambda text: {"rdma_adapters": text.removeprefix("=").split(",")}),
    "NCCL_IB_GID_INDEX": Variable("rdma_gid_index", range(-1, 256)),
    "NCCL_IB_TC": Variable("rdma_traffic_class", range(256)),
    "NCCL_IB_SL": Variable("rdma_service_level", range(16)),
    "NCCL_IB_TIMEOUT": Variable("rdma_timeout", range(32)),
    "NCCL_IB_RETRY_CNT": Variable("rdma_retries", range(8)),
    "NCCL_IB_QPS_PER_CONNECTION": Variable("rdma_queue_pairs", range(1, 129)),
    "NCCL_PXN_DISABLE": Variable(allowed=range(2)),
    "NCCL_ALGO": Variable(read=lambda text: {"algorithm": text.lower()} if text.lower() in ("ring", "tree") else None),
    "NCCL_DEBUG": Variable(read=one_of("log_level", _LEVELS)),
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": Variable(is_managed=True),
    "TORCH_NCCL_BLOCKING_WAIT": Variable(read=one_of("blocking_wait", {"0": False, "1": True})),
}
