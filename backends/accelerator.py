"""What the CUDA and Ascend backends share. They reach their hardware through a Driver and nothing else."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xbackend.backend import Backend, MemoryStats
from xbackend.spec.intents import Intents


def _pinned_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


@dataclass(frozen=True)
class Driver:
    """The calls that need the hardware. Emulation replaces these, and the rest of a backend runs unchanged."""

    #: `torch.cuda` or `torch.npu`.
    api: Any
    device: Callable[[str, int], torch.device] = torch.device
    pin_memory: Callable[[Tensor], Tensor] = Tensor.pin_memory
    #: Without the unpinned original that `pin_memory` would need.
    pinned_zeros: Callable[..., Tensor] = _pinned_zeros
    init_process_group: Callable[..., None] = dist.init_process_group
    #: By the operator's name and the dispatcher's key.
    has_kernel: Callable[[str, str], bool] = torch._C._dispatch_has_kernel_for_dispatch_key
    computing: Callable[[], AbstractContextManager[None]] = nullcontext


class AcceleratorBackend(Backend):
    device_type: str

    def __init__(self, intents: Intents, driver: Driver) -> None:
        super().__init__(intents)
        self._driver = driver
        self._api = driver.api

    def device_count(self) -> int:
        return int(self._api.device_count())

    def describe(self) -> str:
        return str(self._api.get_device_name(self._api.current_device()))

    def synchronize(self) -> None:
        self._api.synchronize()

    def memory(self) -> MemoryStats:
        return MemoryStats(self._api.memory_reserved(), self._api.max_memory_reserved())

    def memory_capacity(self) -> int:
        return int(self._api.mem_get_info()[1])

    def release_memory(self) -> None:
        self._api.empty_cache()

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype != torch.bfloat16 or bool(self._api.is_bf16_supported())

    def computing(self) -> AbstractContextManager[None]:
        return self._driver.computing()

    def to_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device and self.device.type == self.device_type:
            return tensor
        return self._driver.pin_memory(tensor.contiguous()).to(self.device, non_blocking=True)

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._driver.pinned_zeros(shape, dtype=dtype)

    def _select_device(self, local_rank: int) -> torch.device:
        self._api.set_device(local_rank)
        self._api.init()  # The generators exist only from here on.
        return self._driver.device(self.device_type, local_rank)

    def _generator(self) -> torch.Generator:
        generator: torch.Generator = self._api.default_generators[self._api.current_device()]
        return generator

    def _join_group(self, **options: Any) -> None:
        self._driver.init_process_group(self.collectives, **options)
        # Every rank must take part in a group's first operation, which a pipeline's first send would not ensure.
        self.all_reduce(torch.zeros(1, device=self.device))


def unavailable(platform: str, reason: str) -> str:
    return (
        f"this machine cannot run the platform {platform}: {reason}. "
        "Use --emulate to run that platform's code on the CPU, or --platform cpu."
    )
