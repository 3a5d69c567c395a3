"""A simulated GPU. It supplies what a CUDA build of torch has compiled in, and the real `torch.cuda` runs on that."""

import os
import sys
from datetime import timedelta
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from simulated_device import collectives, flash_attention, native
from simulated_device import driver as common


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)


def install():
    driver = common.Driver("cuda", "CUDA_VISIBLE_DEVICES")
    vars(torch._C).update(_compiled_functions(driver))
    # `torch.cuda` looked for these as it was imported.
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(cudaMemGetInfo=lambda device: common.free_and_total_memory()),
        _is_in_bad_fork=driver.is_in_bad_fork,
        _device_count_nvml=driver.visible_count,
        _exchange_device=driver.exchange_device,
        _maybe_exchange_device=lambda index: driver.exchange_device(index),
        _get_device_properties=_properties,
        Stream=driver.stream_class(),
        Event=driver.event_class(),
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.cuda.nvtx._nvtx = SimpleNamespace(rangePushA=lambda name: 0, rangePop=lambda: 0)
    torch.backends.cuda.is_built = lambda: True
    _hide_a_cuda_build()
    _allow_resizing_storages()
    flash_attention.install()
    # bitsandbytes' compiled kernels cannot run here. Without them it takes its own default ones, written in torch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")

    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    collectives.install("cuda", "CUDA")


def _compiled_functions(driver):
    def initialize():
        torch.cuda.default_generators = driver.make_default_generators()

    def set_device(index):
        torch.cuda._lazy_init()
        driver.set_device(index)

    def current_stream(index):
        stream = torch._C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    return {
        "_cuda_init": initialize,
        "_cuda_getDeviceCount": driver.open,
        "_cuda_getDevice": lambda: native.library.get_device(),
        "_cuda_setDevice": set_device,
        "_cuda_getArchFlags": lambda: None,
        "_cuda_synchronize": common.synchronize,
        "_cuda_getCurrentStream": current_stream,
        "_cuda_getCurrentRawStream": lambda index: current_stream(index)[0],
        "_cuda_getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "_cuda_setStream": lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        "_cuda_emptyCache": lambda: None,
        "_cuda_memoryStats": lambda index: common.memory_statistics(),
        "_cuda_resetPeakMemoryStats": lambda index: common.reset_peak_memory(),
        "_nccl_version": lambda: (2 << 32) | (29 << 16) | 7,
        "_nccl_version_suffix": lambda: b"",
    }


def _properties(index):
    major, minor = map(int, os.environ.get("SIMULATED_CAPABILITY", "9.0").split("."))
    return SimpleNamespace(
        name="Simulated GPU", major=major, minor=minor, total_memory=common.MEMORY_BYTES, multi_processor_count=132
    )


def _hide_a_cuda_build():
    """A CUDA build of torch then behaves as a CPU build does here, and never reaches for the real driver."""
    torch.version.cuda = None
    torch.backends.cudnn.is_available = lambda: False


def _allow_resizing_storages():
    """Without CUDA compiled in, torch refuses to resize a CUDA storage, which is how FSDP frees its weights."""
    stock = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return stock(storage, size)
        native.library.resize_device_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.resize_ = resize
