"""Emulations of torch_npu's configuration objects and of its profiler, for the Ascend emulator.

The dataclasses use `__slots__`, so setting a misspelt attribute raises. torch_npu would silently ignore it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.profiler import ProfilerActivity

_TraceHandler = Callable[[torch.profiler.profile], None]


@dataclass(slots=True)
class Hf32Switch:
    """Emulates `torch.npu.matmul` and `torch.npu.conv`."""

    allow_hf32: bool


@dataclass(slots=True)
class Config:
    """Emulates `torch.npu.config`."""

    allow_internal_format: bool = False


def make_emulated_profiler() -> SimpleNamespace:
    """Return an emulation of `torch_npu.profiler` that traces the host's work."""
    return SimpleNamespace(
        profile=_profile,
        tensorboard_trace_handler=_tensorboard_trace_handler,
        ProfilerActivity=SimpleNamespace(CPU=ProfilerActivity.CPU, NPU=ProfilerActivity.CPU),
    )


def _profile(*, activities: Iterable[ProfilerActivity], on_trace_ready: _TraceHandler) -> torch.profiler.profile:
    return torch.profiler.profile(activities=set(activities), on_trace_ready=on_trace_ready)


def _tensorboard_trace_handler(dir_name: str, worker_name: str) -> _TraceHandler:
    handler: _TraceHandler = torch.profiler.tensorboard_trace_handler(dir_name, worker_name)
    return handler
