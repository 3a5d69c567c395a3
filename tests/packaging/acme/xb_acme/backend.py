"""The platform at run time."""

from typing import Any

import psutil
import torch

from xbackend import InputError
from xbackend.backend import Backend, MemoryStats
from xbackend.spec.intents import Intents

from .backend_spec import device_count


class AcmeBackend(Backend):
    collectives = "gloo"

    def device_count(self) -> int | None:
        return device_count() or None

    def describe(self) -> str:
        return "Acme 1"

    def synchronize(self) -> None:
        """It queues nothing."""

    def memory(self) -> MemoryStats:
        resident = psutil.Process().memory_info().rss
        return MemoryStats(resident, resident)

    def memory_capacity(self) -> int:
        return 16 * 2**30

    def release_memory(self) -> None:
        """It keeps nothing for reuse."""

    def _select_device(self, local_rank: int) -> torch.device:
        return torch.device("cpu")

    def _generator(self) -> torch.Generator:
        return torch.default_generator

    def _join_group(self, **options: Any) -> None:
        torch.distributed.init_process_group(self.collectives, **options)


def load(intents: Intents, emulate: bool) -> Backend:
    if not emulate and not device_count():
        raise InputError("this machine has no Acme. Set ACME_DEVICES, or use --emulate.")
    return AcmeBackend(intents)
