"""torch_npu's switches and its profiler, for the stand-in."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch


# These have slots, because torch_npu would silently ignore a misspelt attribute.
@dataclass(slots=True)
class Hf32Switch:
    allow_hf32: bool


@dataclass(slots=True)
class Config:
    allow_internal_format: bool = False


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
