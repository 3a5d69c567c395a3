"""Stand-ins for `torch.cuda` and its like, which compute on the CPU and communicate over gloo.

A stand-in has only the calls that the backends use, so a call to any other fails here as a misspelt one would there.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch

from .accelerator import Driver
from .cpu.runtime import join_gloo_group, resident_memory, trim_heap

_DEVICES = 16


class Emulator:
    _device_type: str
    _collectives: str
    _name: str
    _visible_devices: str
    _interface: str

    def __init__(self) -> None:
        self._current = 0
        self.default_generators: tuple[torch.Generator, ...] = ()

    def _visible(self) -> list[int]:
        listed = os.environ.get(self._visible_devices)
        if listed is None:
            return list(range(_DEVICES))
        return [int(word) for word in listed.split(",") if word.isdigit() and int(word) < _DEVICES]

    def init(self) -> None:
        self.default_generators = (torch.default_generator,) * self.device_count()

    def is_available(self) -> bool:
        return self.device_count() > 0

    def device_count(self) -> int:
        return len(self._visible())

    def set_device(self, device: int, /) -> None:
        if not 0 <= device < self.device_count():
            raise RuntimeError(f"invalid device ordinal {device}")
        self._current = device

    def current_device(self) -> int:
        return self._current

    def get_device_name(self, device: int, /) -> str:
        return f"{self._name} (emulated on the CPU)"

    def is_bf16_supported(self) -> bool:
        return True

    def synchronize(self) -> None:
        """The CPU has finished by the time a call returns."""

    def empty_cache(self) -> None:
        trim_heap()

    def mem_get_info(self) -> tuple[int, int]:
        return psutil.virtual_memory().available, psutil.virtual_memory().total

    def memory_reserved(self) -> int:
        return resident_memory().current_bytes

    def max_memory_reserved(self) -> int:
        return resident_memory().peak_bytes

    def _joining(self, timeout: timedelta) -> None:
        """Called before the process group is made."""


class CudaEmulator(Emulator):
    _device_type, _collectives, _name = "cuda", "nccl", "CUDA GPU"
    _visible_devices, _interface = "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME"

    def get_device_capability(self) -> tuple[int, int]:
        return (9, 0)


def stand_in_driver(api: Emulator) -> Driver:
    def device(kind: str, index: int) -> torch.device:
        if kind != api._device_type:
            raise RuntimeError(f"this platform has no device of the type {kind}")
        return torch.device("cpu")

    def init_process_group(library: str, **options: Any) -> None:
        if library != api._collectives:
            raise RuntimeError(f"this platform has no collective library {library}")
        api._joining(options["timeout"])
        if (interface := os.environ.get(api._interface, "").lstrip("=")) in dict(socket.if_nameindex()).values():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        join_gloo_group(**options)

    return Driver(
        api,
        device=device,
        pin_memory=torch.clone,
        pinned_zeros=torch.zeros,
        init_process_group=init_process_group,
        has_kernel=lambda operator, key: True,
    )
