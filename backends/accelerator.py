"""The base class of the CUDA and Ascend backends.

Both backends make every hardware call through a `Driver`. With `--emulate` they are given a driver that runs on the
CPU, so the rest of their code can be exercised without the device.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from xbackend.backend import Backend, MemoryStats
from xbackend.errors import InputError
from xbackend.libraries import torch_compat
from xbackend.spec.intents import Intents

#: The module `torch.cuda` or `torch.npu`, or an emulator of one. They share no type.
DeviceApi: TypeAlias = Any


def _pinned_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


@dataclass(frozen=True)
class Driver:
    """The calls that need the hardware. Emulation replaces these, and the rest of a backend runs unchanged."""

    api: DeviceApi
    #: Makes a device from its type and its index.
    device: Callable[[str, int], torch.device] = torch.device
    pin_memory: Callable[[Tensor], Tensor] = Tensor.pin_memory
    #: Allocates pinned memory directly, without the unpinned original that `pin_memory` would need.
    pinned_zeros: Callable[..., Tensor] = _pinned_zeros
    init_process_group: Callable[..., None] = dist.init_process_group
    #: Tells from an operator's name and a dispatch key whether the device has a kernel for it.
    has_kernel: Callable[[str, str], bool] = torch_compat.has_kernel
    #: Makes the context for an update's work on the device.
    computing: Callable[[], AbstractContextManager[None]] = nullcontext


class AcceleratorBackend(Backend):
    """A backend for a device whose torch module has the same functions as `torch.cuda`."""

    #: torch's name for the device, such as "cuda".
    device_type: str

    def __init__(self, intents: Intents, driver: Driver) -> None:
        super().__init__(intents)
        self._driver = driver
        self._api = driver.api

    def device_count(self) -> int:
        return int(self._api.device_count())

    def describe(self) -> str:
        index = self._api.current_device()
        return str(self._api.get_device_name(index))

    def synchronize(self) -> None:
        self._api.synchronize()

    def memory(self) -> MemoryStats:
        """Return the current and the peak bytes that the caching allocator has reserved."""
        return MemoryStats(current_bytes=self._api.memory_reserved(), peak_bytes=self._api.max_memory_reserved())

    def memory_capacity(self) -> int:
        _free_bytes, total_bytes = self._api.mem_get_info()
        return int(total_bytes)

    def release_memory(self) -> None:
        self._api.empty_cache()

    def supports(self, dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            return bool(self._api.is_bf16_supported())
        return True

    def computing(self) -> AbstractContextManager[None]:
        return self._driver.computing()

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device asynchronously, through pinned memory."""
        # Under emulation the device is the host, and the tensor is still copied, as it would be on hardware.
        is_emulated = self.device.type != self.device_type
        if tensor.device == self.device and not is_emulated:
            return tensor
        pinned = self._driver.pin_memory(tensor.contiguous())
        return pinned.to(self.device, non_blocking=True)

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._driver.pinned_zeros(shape, dtype=dtype)

    def _select_device(self, local_rank: int) -> torch.device:
        """Make device `local_rank` the current one, initialize it, and return it."""
        self._api.set_device(local_rank)
        self._api.init()  # The random generators exist only from here on.
        return self._driver.device(self.device_type, local_rank)

    def _generator(self) -> torch.Generator:
        index = self._api.current_device()
        generator: torch.Generator = self._api.default_generators[index]
        return generator

    def _join_group(self, **options: Any) -> None:
        """Create the default process group, and run a first all-reduce to set up its communicator."""
        self._driver.init_process_group(self.collectives, **options)
        # Every rank must take part in a group's first operation, which a pipeline's first send would not ensure.
        self.all_reduce(torch.zeros(1, device=self.device))


def make_unavailable_error(platform: str, reason: str) -> InputError:
    """Return the error for a platform that this machine cannot run."""
    return InputError(
        f"this machine cannot run the platform {platform}: {reason}. "
        "Use --emulate to run that platform's code on the CPU, or --platform cpu."
    )
