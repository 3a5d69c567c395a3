"""Measures this machine's devices for a few seconds, and describes them as a row of the hardware table.

The planner assumes that memory and links reach only `MEMORY_EFFICIENCY` and `LINK_EFFICIENCY` of their rated bandwidth.
The measured bandwidths are therefore divided by those fractions before they are stored.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.family import DTYPES
from xbackend.hardware.table import GIB
from xbackend.kernels.timing import Action, matmul_flops_per_second, mean_seconds, seconds_of_each_call
from xbackend.planner.network import LINK_EFFICIENCY
from xbackend.planner.timing import MEMORY_EFFICIENCY
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

#: The keys and values of one table in a hardware file.
HardwareRow = dict[str, Any]

_SECONDS_PER_MEASUREMENT = 0.5
_MAX_CALLS_PER_MEASUREMENT = 1000
_ATTENTION_HEADS = 8
_ATTENTION_HEAD_SIZE = 64


def measure(rank_info: RankInfo, platform: str) -> HardwareRow:
    """Benchmark matmuls, attention, memory, kernel launches and links on all ranks at once, as in training."""
    spec = backend_spec(platform)
    # The sizes are large enough to keep the device busy, and to overflow its caches.
    matrix_side = 8192 if spec.is_accelerator else 512
    buffer_elements = 2**28 if spec.is_accelerator else 2**24

    with spec.load(Intents()) as backend:
        backend.start(rank_info)

        tflops = {}
        for precision, dtype in DTYPES.items():
            if backend.supports(dtype):
                tflops[precision] = _measure_matmul_tflops(backend, dtype, side=matrix_side)

        usual_precision = "bf16" if spec.is_accelerator and "bf16" in tflops else "fp32"
        attention_tflops = _measure_attention_tflops(backend, DTYPES[usual_precision], tokens=matrix_side)

        buffer = torch.zeros(buffer_elements, device=backend.device)
        memory_gbps = _measure_memory_gbps(backend, buffer)
        launch_microseconds = _measure_launch_microseconds(backend)
        link_gbps = _measure_link_gbps(backend, buffer) if backend.world_size > 1 else memory_gbps

        return {
            "platform": platform,
            "source": f"Measured on {backend.describe()}",
            "tflops": tflops,
            # `tflops` is measured and not a data sheet's peak, so it needs no further discount.
            "matmul_share": 1.0,
            "attention_share": min(attention_tflops / tflops[usual_precision], 1.0),
            "memory_gbps": memory_gbps,
            "launch_microseconds": launch_microseconds,
            "link_gbps": link_gbps,
            "memory_gib": backend.memory_capacity() / GIB,
            "devices_per_node": backend.world_size,
        }


def _measure_matmul_tflops(backend: Backend, dtype: torch.dtype, *, side: int) -> float:
    """Return the measured TFLOP/s of multiplying square matrices with `side` rows."""
    matrix = torch.randn(side, side, dtype=dtype, device=backend.device)
    timer = functools.partial(_time_action, backend)
    return matmul_flops_per_second(backend, matrix, timer) / 1e12


def _measure_attention_tflops(backend: Backend, dtype: torch.dtype, *, tokens: int) -> float:
    """Return the measured TFLOP/s of non-causal attention's forward pass over `tokens` positions."""
    hidden = torch.randn(1, _ATTENTION_HEADS, tokens, _ATTENTION_HEAD_SIZE, dtype=dtype, device=backend.device)
    seconds = _time_action(backend, lambda: backend.attention(hidden, hidden, hidden))
    flops = 4 * _ATTENTION_HEADS * tokens * tokens * _ATTENTION_HEAD_SIZE
    return flops / seconds / 1e12


def _measure_memory_gbps(backend: Backend, buffer: Tensor) -> float:
    """Return the memory bandwidth of an in-place addition in GB/s, divided by `MEMORY_EFFICIENCY`."""
    seconds = _time_action(backend, lambda: buffer.add_(1))
    read_and_written_bytes = 2 * buffer.nbytes
    return read_and_written_bytes / seconds / MEMORY_EFFICIENCY / 1e9


def _measure_link_gbps(backend: Backend, buffer: Tensor) -> float:
    """Return the bus bandwidth of an all-reduce among all ranks in GB/s, divided by `LINK_EFFICIENCY`."""
    seconds = _time_action(backend, lambda: backend.all_reduce(buffer))
    bytes_per_link = 2 * buffer.nbytes * (1 - 1 / backend.world_size)
    return bytes_per_link / seconds / LINK_EFFICIENCY / 1e9


def _measure_launch_microseconds(backend: Backend) -> float:
    """Return the time of an operator that has next to no work."""
    one_element = torch.zeros(1, device=backend.device)
    return 1e6 * _time_action(backend, lambda: one_element.add(1))


def _time_action(backend: Backend, action: Action) -> float:
    """Return the mean seconds per call of `action`, over about half a second of calls."""
    (first_seconds,) = seconds_of_each_call(backend, action, calls=1)
    wanted_calls = int(_SECONDS_PER_MEASUREMENT / first_seconds)
    wanted_calls = min(max(wanted_calls, 1), _MAX_CALLS_PER_MEASUREMENT)

    # The action may be a collective, so all ranks must make the same number of calls.
    (calls,) = backend.max_over_ranks(wanted_calls)
    return mean_seconds(backend, action, calls=calls)
