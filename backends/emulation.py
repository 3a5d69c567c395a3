"""Emulators of `torch.cuda` and `torch.npu` for `--emulate`. They compute on the CPU and communicate over gloo.

An emulator has only the functions that the backends use, so a misspelt call fails as it would on hardware.
Its public names match the emulated module's, and its own helpers begin with an underscore.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch

from .accelerator import Driver
from .cpu.runtime import join_gloo_group, read_resident_memory, trim_heap

_DEVICE_COUNT = 16
_HOPPER_CAPABILITY = (9, 0)


class Emulator:
    """The functions that `torch.cuda` and `torch.npu` have in common, for a machine with 16 imaginary devices."""

    #: torch's names for the emulated device and for its collective library.
    _device_type: str
    _collectives: str
    #: The device's name, for people to read.
    _name: str
    #: The environment variables that choose the devices and the network interface.
    _devices_variable: str
    _interface_variable: str

    def __init__(self) -> None:
        self._current_device = 0
        self.default_generators: tuple[torch.Generator, ...] = ()

    def init(self) -> None:
        self.default_generators = (torch.default_generator,) * self.device_count()

    def is_available(self) -> bool:
        return self.device_count() > 0

    def device_count(self) -> int:
        return len(self._visible_devices())

    def set_device(self, device: int, /) -> None:
        if not 0 <= device < self.device_count():
            raise RuntimeError(f"invalid device ordinal {device}")
        self._current_device = device

    def current_device(self) -> int:
        return self._current_device

    def get_device_name(self, device: int, /) -> str:
        return f"{self._name} (emulated on the CPU)"

    def is_bf16_supported(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Do nothing, because the CPU has finished by the time a call returns."""

    def empty_cache(self) -> None:
        trim_heap()

    def mem_get_info(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def memory_reserved(self) -> int:
        return read_resident_memory().current_bytes

    def max_memory_reserved(self) -> int:
        return read_resident_memory().peak_bytes

    def _visible_devices(self) -> list[int]:
        """Return the numbers of the devices that the environment leaves visible."""
        listed = os.environ.get(self._devices_variable)
        if listed is None:
            return list(range(_DEVICE_COUNT))
        numbers = [int(word) for word in listed.split(",") if word.isdigit()]
        return [number for number in numbers if number < _DEVICE_COUNT]

    def _make_device(self, device_type: str, index: int) -> torch.device:
        """Replace `torch.device`: check the device type, and return the CPU."""
        if device_type != self._device_type:
            raise RuntimeError(f"this platform has no device of the type {device_type}")
        return torch.device("cpu")

    def _init_process_group(self, library: str, **options: Any) -> None:
        """Form a gloo group in place of one of `library`, on the network interface that `library` was given."""
        if library != self._collectives:
            raise RuntimeError(f"this platform has no collective library {library}")
        self._prepare_collectives(options["timeout"])

        interface = os.environ.get(self._interface_variable, "").lstrip("=")
        present = [name for _index, name in socket.if_nameindex()]
        if interface in present:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        join_gloo_group(**options)

    def _prepare_collectives(self, timeout: timedelta) -> None:
        """Let a subclass check the group's timeout, and put its library's limits in place."""


class CudaEmulator(Emulator):
    """An emulator of `torch.cuda`."""

    _device_type = "cuda"
    _collectives = "nccl"
    _name = "CUDA GPU"
    _devices_variable = "CUDA_VISIBLE_DEVICES"
    _interface_variable = "NCCL_SOCKET_IFNAME"

    def get_device_capability(self) -> tuple[int, int]:
        return _HOPPER_CAPABILITY


def emulated_driver(emulator: Emulator) -> Driver:
    """Return a driver that sends a backend's hardware calls to the emulator."""
    return Driver(
        emulator,
        device=emulator._make_device,
        pin_memory=torch.clone,
        pinned_zeros=torch.zeros,
        init_process_group=emulator._init_process_group,
        has_kernel=lambda operator, dispatch_key: True,
    )
