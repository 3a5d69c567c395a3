"""The CPU backend, which communicates over gloo.

The CUDA and Ascend emulators also run on the CPU, and reuse `join_gloo_group`, `trim_heap` and `read_resident_memory`.
"""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from typing import Any

import psutil
import torch
import torch.distributed as dist

from xbackend.backend import Backend, Collectives, MemoryStats
from xbackend.hardware.host_memory import host_memory
from xbackend.spec.intents import Intents

from . import gloo, onednn
from .kernels import KERNELS
from .spec import SPEC

#: For each of glibc's environment variables, the `mallopt` parameter that changes the same setting.
_MALLOPT_PARAMETERS = {
    "MALLOC_TRIM_THRESHOLD_": -1,
    "MALLOC_MMAP_THRESHOLD_": -3,
    "MALLOC_MMAP_MAX_": -4,
    "MALLOC_ARENA_MAX": -8,
}


class CpuBackend(Backend):
    """A backend that computes on the host. Any number of ranks can share it."""

    collectives = SPEC.collectives
    bucket_elements = SPEC.bucket_elements
    own_collectives = Collectives(all_gather=gloo.all_gather, reduce_scatter=gloo.reduce_scatter)

    def __init__(self, intents: Intents) -> None:
        super().__init__(intents)
        if intents.fused_kernels:
            self.fused = KERNELS

    def device_count(self) -> None:
        return None  # Any number of ranks can share the CPU.

    def describe(self) -> str:
        return f"{platform.machine()} CPU"

    def synchronize(self) -> None:
        """Do nothing, because a CPU queues no work."""

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for an update, in which fp32 matrix products go to oneDNN if that is faster here."""
        if self.intents.fused_kernels and onednn.is_onednn_faster():
            return onednn.use_onednn_matmul()
        return super().computing()

    def memory(self) -> MemoryStats:
        return read_resident_memory()

    def memory_capacity(self) -> int:
        return host_memory().total_bytes

    def release_memory(self) -> None:
        trim_heap()

    def _select_device(self, local_rank: int) -> torch.device:
        _apply_malloc_variables()
        return torch.device("cpu")

    def _generator(self) -> torch.Generator:
        return torch.default_generator

    def _join_group(self, **options: Any) -> None:
        join_gloo_group(**options)


def join_gloo_group(**options: Any) -> None:
    """Form the default process group over gloo, with the given keywords of `init_process_group`.

    On Linux, this also moves the calling thread to the SCHED_BATCH scheduling class.
    """
    # When every core is busy, gloo's socket thread preempts the thread that holds a lock and then spins on that lock,
    # which costs each collective a time slice. SCHED_BATCH threads do not preempt, and new threads inherit the policy.
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", **options)


def _has_glibc() -> bool:
    library, _version = platform.libc_ver()
    return library == "glibc"


def _apply_malloc_variables() -> None:
    """Apply the MALLOC_* variables with `mallopt`, because glibc read them at start-up, maybe before they were set."""
    if not _has_glibc():
        return
    for name, parameter in _MALLOPT_PARAMETERS.items():
        value = os.environ.get(name, "")
        if value.isdigit():
            ctypes.CDLL(None).mallopt(parameter, int(value))


def trim_heap() -> None:
    """Return the freed memory that glibc has kept to the operating system."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def read_resident_memory() -> MemoryStats:
    """Return the present and the peak size of this process's resident memory."""
    current_bytes = psutil.Process().memory_info().rss
    return MemoryStats(current_bytes=current_bytes, peak_bytes=max(current_bytes, _read_peak_resident_bytes()))


def _read_peak_resident_bytes() -> int:
    """Return the peak resident memory of this process, or 0 if the kernel does not report it."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    # On Linux, getrusage would also count the peak of whatever process started this one.
    with open("/proc/self/status") as status:
        for line in status:
            if line.startswith("VmHWM"):
                kibibytes = int(line.split()[1])
                return kibibytes * 1024
    return 0


def load(intents: Intents, emulate: bool) -> Backend:
    """Return the CPU backend, which has nothing to emulate."""
    return CpuBackend(intents)
