"""A simulated GPU: the functions that a CUDA build of torch has compiled in, on which the real `torch.cuda` runs."""

import os
import sys
from datetime import timedelta
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from simulated_device import collectives, flash_attention, grouped_mm, native
from simulated_device.driver import (
    MEMORY_BYTES,
    Driver,
    free_and_total_memory,
    memory_statistics,
    reset_peak_memory,
    synchronize,
)

#: NCCL 2.29.7, packed as torch packs it.
_NCCL_VERSION = (2 << 32) | (29 << 16) | 7


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """A gloo backend with the constructor of NCCL's."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)


def install():
    """Give the torch that has just been imported its simulated GPUs, with their attention kernels and NCCL."""
    driver = Driver("cuda", "CUDA_VISIBLE_DEVICES")
    vars(torch._C).update(_compiled_functions(driver))

    # `torch.cuda` looked for these as it was imported.
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(cudaMemGetInfo=lambda device: free_and_total_memory()),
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
    grouped_mm.install()
    # bitsandbytes' compiled kernels cannot run here. Without them it takes its own default ones, written in torch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")

    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    collectives.install("cuda", "CUDA")


def _compiled_functions(driver):
    """Return, by name, the functions that `torch.cuda` expects to find in `torch._C`."""

    def initialize():
        torch.cuda.default_generators = driver.make_default_generators()

    def set_device(index):
        torch.cuda._lazy_init()
        driver.set_device(index)

    def current_stream(index):
        stream = torch._C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def current_raw_stream(index):
        return torch._C._accelerator_getStream(index).stream_id

    def default_stream(index):
        _, device_index, device_type = current_stream(index)
        return 0, device_index, device_type

    def set_stream(**identity):
        torch._C._accelerator_setStream(torch.Stream(**identity))

    return {
        "_cuda_init": initialize,
        "_cuda_getDeviceCount": driver.open,
        "_cuda_getDevice": lambda: native.library.get_device(),
        "_cuda_setDevice": set_device,
        "_cuda_getArchFlags": lambda: None,
        "_cuda_synchronize": synchronize,
        "_cuda_getCurrentStream": current_stream,
        "_cuda_getCurrentRawStream": current_raw_stream,
        "_cuda_getDefaultStream": default_stream,
        "_cuda_setStream": set_stream,
        "_cuda_emptyCache": lambda: None,
        "_cuda_memoryStats": lambda index: memory_statistics(),
        "_cuda_resetPeakMemoryStats": lambda index: reset_peak_memory(),
        "_nccl_version": lambda: _NCCL_VERSION,
        "_nccl_version_suffix": lambda: b"",
    }


def _properties(index):
    """Return a device's properties. The variable SIMULATED_CAPABILITY chooses its compute capability."""
    major, minor = os.environ.get("SIMULATED_CAPABILITY", "9.0").split(".")
    return SimpleNamespace(
        name="Simulated GPU",
        major=int(major),
        minor=int(minor),
        total_memory=MEMORY_BYTES,
        multi_processor_count=132,
    )


def _hide_a_cuda_build():
    """Make a CUDA build of torch behave as a CPU build does here, so that it never reaches for the real driver."""
    torch.version.cuda = None
    torch.backends.cudnn.is_available = lambda: False


def _allow_resizing_storages():
    """Let a CUDA storage be resized, which is how FSDP frees its weights. A CPU build of torch refuses that."""
    stock_resize = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return stock_resize(storage, size)
        native.library.resize_device_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.resize_ = resize
