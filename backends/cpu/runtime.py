"""The CPU backend."""

import ctypes
import os
import platform
import resource
import sys

import psutil
import torch

from xbackend.backend import Backend, MemoryStats
from xbackend.spec.intents import Intents

_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_MAX_": -4}


class CpuBackend(Backend):
    collectives = "gloo"
    # gloo copies a bucket to reduce or gather it, so large ones raise the peak.
    bucket_elements = 4_000_000

    def device_count(self) -> None:
        return None

    def describe(self) -> str:
        return f"{platform.machine()} CPU"

    def synchronize(self) -> None:
        """A CPU queues nothing."""

    def memory(self) -> MemoryStats:
        return resident_memory()

    def _select_device(self, local_rank: int) -> torch.device:
        if platform.libc_ver()[0] == "glibc":
            # glibc read its variables when the process began, which may be before they were set.
            for name, option in _MALLOPT.items():
                if os.environ.get(name, "").isdigit():
                    ctypes.CDLL(None).mallopt(option, int(os.environ[name]))
        return torch.device("cpu")

    def _generator(self) -> torch.Generator:
        return torch.default_generator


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
