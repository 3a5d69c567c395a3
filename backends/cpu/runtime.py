"""The CPU backend."""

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

from xbackend.backend import Backend, MemoryStats
from xbackend.hardware.host_memory import host_memory
from xbackend.spec.intents import Intents

from . import gloo, products
from .kernels import KERNELS
from .spec import SPEC

_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_MMAP_MAX_": -4, "MALLOC_ARENA_MAX": -8}


class CpuBackend(Backend):
    collectives = "gloo"
    bucket_elements = SPEC.bucket_elements
    own_collectives = (gloo.all_gather, gloo.reduce_scatter)

    def __init__(self, intents: Intents) -> None:
        super().__init__(intents)
        if intents.fused_kernels:
            self.fused = KERNELS

    def device_count(self) -> None:
        return None

    def describe(self) -> str:
        return f"{platform.machine()} CPU"

    def synchronize(self) -> None:
        """A CPU queues nothing."""

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return products.through_onednn() if self.intents.fused_kernels and products.is_faster() else super().computing()

    def memory(self) -> MemoryStats:
        return resident_memory()

    def memory_capacity(self) -> int:
        return host_memory().total_bytes

    def release_memory(self) -> None:
        trim_heap()

    def _select_device(self, local_rank: int) -> torch.device:
        if platform.libc_ver()[0] == "glibc":
            # glibc read its variables when the process began, which may be before they were set.
            for name, option in _MALLOPT.items():
                if os.environ.get(name, "").isdigit():
                    ctypes.CDLL(None).mallopt(option, int(os.environ[name]))
        return torch.device("cpu")

    def _generator(self) -> torch.Generator:
        return torch.default_generator

    def _join_group(self, **options: Any) -> None:
        join_gloo_group(**options)


def join_gloo_group(**options: Any) -> None:
    # gloo's socket thread spins on a lock. Where every core is busy, it wakes by preempting the very thread that
    # holds the lock, and each collective loses a time slice. Threads of the batch class, which is inherited, do not.
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", **options)


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_memory() -> MemoryStats:
    current = psutil.Process().memory_info().rss
    if sys.platform == "linux":
        # getrusage would also count the peak of whatever process started this one.
        with open("/proc/self/status") as status:
            peak = next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return MemoryStats(current, max(current, peak))


def load(intents: Intents, emulate: bool) -> Backend:
    return CpuBackend(intents)
