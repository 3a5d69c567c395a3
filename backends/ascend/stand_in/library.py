"""The stand-in as a whole: the names of `torch_npu` that the backend uses, and its driver."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch

from xbackend.errors import InputError

from ...accelerator import Driver
from ...emulation import StandIn, stand_in_driver
from ..variables import longest_wait_seconds, variable_problems
from . import operators
from .collectives import hold_to_hccl, one_work_per_batch
from .rules import require, rules_of_a_step


# These have slots, because torch_npu would silently ignore a misspelt attribute.
@dataclass(slots=True)
class _Hf32Switch:
    allow_hf32: bool


@dataclass(slots=True)
class _Config:
    allow_internal_format: bool = False


class AscendStandIn(StandIn):
    """`torch_npu.npu`."""

    _device_type, _collectives, _name = "npu", "hccl", "Ascend NPU"
    _visible_devices, _interface = "ASCEND_RT_VISIBLE_DEVICES", "HCCL_SOCKET_IFNAME"

    def __init__(self) -> None:
        super().__init__()
        self.matmul, self.conv, self.config = _Hf32Switch(False), _Hf32Switch(True), _Config()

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


def host_profiler() -> SimpleNamespace:
    """`torch_npu.profiler`, which here traces the host's work."""
    host = torch.profiler.ProfilerActivity.CPU
    return SimpleNamespace(
        profile=lambda *, activities, on_trace_ready: torch.profiler.profile(
            activities=set(activities), on_trace_ready=on_trace_ready
        ),
        tensorboard_trace_handler=lambda dir_name, worker_name: torch.profiler.tensorboard_trace_handler(
            dir_name, worker_name
        ),
        ProfilerActivity=SimpleNamespace(CPU=host, NPU=host),
    )


def stand_in() -> tuple[Any, Driver]:
    library = SimpleNamespace(
        npu=AscendStandIn(),
        profiler=host_profiler(),
        **{name: function for name, function in vars(operators).items() if name.startswith("npu_")},
    )
    return library, replace(stand_in_driver(library.npu), computing=_computing)
