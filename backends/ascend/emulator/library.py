"""Builds the replacement for the module `torch_npu` that the Ascend backend uses under `--emulate`.

The replacement computes on the CPU, communicates over gloo, and raises wherever a real NPU would refuse a call. It has
only the names that the backend uses.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace

from xbackend.errors import InputError

from ...accelerator import Driver
from ...emulation import Emulator, emulated_driver
from ..kernels import TorchNpu
from ..variables import find_variable_problems, longest_wait_seconds
from . import operators
from .collectives import emulate_batch_isend_irecv, install_hccl_checks
from .facilities import Config, Hf32Switch, make_emulated_profiler
from .rules import enforce_device_rules, require


class AscendEmulator(Emulator):
    """An emulator of `torch_npu.npu`."""

    _device_type = "npu"
    _collectives = "hccl"
    _name = "Ascend NPU"
    _devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    _interface_variable = "HCCL_SOCKET_IFNAME"

    def __init__(self) -> None:
        super().__init__()
        self.matmul = Hf32Switch(allow_hf32=False)
        self.conv = Hf32Switch(allow_hf32=True)
        self.config = Config()

    def init(self) -> None:
        """Initialize the devices. Raises InputError if the environment has a variable that is invalid on Ascend."""
        problems = list(find_variable_problems(os.environ))
        if problems:
            raise InputError(f"on Ascend: {'; '.join(problems)}.")
        super().init()

    def set_compile_mode(self, jit_compile: bool = False) -> None:
        require(
            not jit_compile, "jit_compile must be off: operators compiled on the fly are recompiled for each new shape"
        )

    def _visible_devices(self) -> list[int]:
        devices = super()._visible_devices()
        if devices != sorted(devices):
            return []  # CANN shows no device at all for a list that is out of order.
        return devices

    def _prepare_collectives(self, timeout: timedelta) -> None:
        """Check that the process group's timeout exceeds HCCL's own, and install the checks on collectives."""
        hccl_seconds = longest_wait_seconds(os.environ)
        require(
            timeout.total_seconds() > hccl_seconds,
            f"a process group's timeout must exceed {hccl_seconds} s, or a hang ends before HCCL logs its cause",
        )
        # torch removes the checks when this object is garbage-collected, so the emulator keeps a reference.
        self._hccl_checks = install_hccl_checks()


def emulated_torch_npu() -> TorchNpu:
    """Return an object that takes the place of the module `torch_npu`."""
    return SimpleNamespace(
        npu=AscendEmulator(),
        profiler=make_emulated_profiler(),
        npu_fusion_attention=operators.npu_fusion_attention,
        npu_grouped_matmul=operators.npu_grouped_matmul,
        npu_rms_norm=operators.npu_rms_norm,
        npu_swiglu=operators.npu_swiglu,
        npu_rotary_mul=operators.npu_rotary_mul,
    )


def emulated_npu_driver(emulator: AscendEmulator) -> Driver:
    """Return a driver for the emulator that enforces an NPU's rules during each update."""
    return dataclasses.replace(emulated_driver(emulator), computing=_computing)


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    """Apply an NPU's restrictions on operators, and torch_npu's form of `batch_isend_irecv`, inside the context."""
    with enforce_device_rules(), emulate_batch_isend_irecv():
        yield
