"""The stand-in as a whole: the names of `torch_npu` that the backend uses, and its driver."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from xbackend.errors import InputError

from ...accelerator import Driver
from ...emulation import Emulator, stand_in_driver
from ..variables import longest_wait_seconds, variable_problems
from . import operators
from .collectives import hold_to_hccl, one_work_per_batch
from .facilities import Config, Hf32Switch, host_profiler
from .rules import require, rules_of_a_step


class AscendEmulator(Emulator):
    """`torch_npu.npu`."""

    _device_type, _collectives, _name = "npu", "hccl", "Ascend NPU"
    _visible_devices, _interface = "ASCEND_RT_VISIBLE_DEVICES", "HCCL_SOCKET_IFNAME"

    def __init__(self) -> None:
        super().__init__()
        self.matmul, self.conv, self.config = Hf32Switch(False), Hf32Switch(True), Config()

    def _visible(self) -> list[int]:
        devices = super()._visible()
        return devices if devices == sorted(devices) else []

    def init(self) -> None:
        if problems := list(variable_problems(os.environ)):
            raise InputError(f"on Ascend: {'; '.join(problems)}.")
        super().init()

    def set_compile_mode(self, jit_compile: bool = False) -> None:
        require(not jit_compile, "compiled on the fly, each new shape compiles again, and the fused rotary is limited")

    def _joining(self, timeout: timedelta) -> None:
        wait = longest_wait_seconds(os.environ)
        require(timeout.total_seconds() > wait, f"a group that waits at most {wait} s ends before HCCL logs the cause")
        self._limits = hold_to_hccl()


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    with rules_of_a_step(), one_work_per_batch():
        yield


def stand_in() -> tuple[Any, Driver]:
    library = SimpleNamespace(
        npu=AscendEmulator(),
        profiler=host_profiler(),
        **{name: function for name, function in vars(operators).items() if name.startswith("npu_")},
    )
    return library, replace(stand_in_driver(library.npu), computing=_computing)
