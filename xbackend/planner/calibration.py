"""A short measurement of this machine, as a row of the hardware table."""

import time
from collections.abc import Callable
from typing import Any

import torch

from xbackend.backend import Backend
from xbackend.family import DTYPES
from xbackend.hardware.table import GIB
from xbackend.planner.timing import LINK_SHARE, MEMORY_SHARE
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

_SECONDS_EACH = 0.5


def measure(rank_info: RankInfo, platform: str) -> dict[str, Any]:
    """Every rank measures at once, as they would train."""
    spec = backend_spec(platform)
    side, size = (8192, 1 << 28) if spec.is_accelerator else (512, 1 << 24)
    with spec.load(Intents()) as backend:
        backend.start(rank_info)
        row: dict[str, Any] = {"platform": platform, "source": f"Measured on {backend.describe()}", "tflops": {}}
        for name, dtype in DTYPES.items():
            if backend.supports(dtype):
                row["tflops"][name] = 2 * side**3 / _product_seconds(backend, side, dtype) / 1e12
        usual = "bf16" if spec.is_accelerator and "bf16" in row["tflops"] else "fp32"
        x = torch.randn(1, 8, side, 64, dtype=DTYPES[usual], device=backend.device)
        attention = 4 * 8 * side * side * 64 / _seconds(backend, lambda: backend.attention(x, x, x)) / 1e12
        row |= {"matmul_share": 1.0, "attention_share": min(attention / row["tflops"][usual], 1.0)}
        large, small = torch.zeros(size, device=backend.device), torch.zeros(1, device=backend.device)
        row["memory_gbps"] = 2 * large.nbytes / _seconds(backend, lambda: large.add_(1)) / MEMORY_SHARE / 1e9
        row["launch_microseconds"] = 1e6 * _seconds(backend, lambda: small.add(1))
        row["link_gbps"], ranks = row["memory_gbps"], backend.world_size
        if ranks > 1:
            carried = 2 * large.nbytes * (1 - 1 / ranks)
            row["link_gbps"] = carried / _seconds(backend, lambda: backend.all_reduce(large)) / LINK_SHARE / 1e9
        row |= {"memory_gib": backend.memory_capacity() / GIB, "devices_per_node": ranks}
    return row


def _product_seconds(backend: Backend, side: int, dtype: torch.dtype) -> float:
    matrix = torch.randn(side, side, dtype=dtype, device=backend.device)
    with backend.computing():
        return _seconds(backend, lambda: matrix @ matrix.t())


def _seconds(backend: Backend, action: Callable[[], object]) -> float:
    def timed(count: int) -> float:
        backend.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            action()
        backend.synchronize()
        return (time.perf_counter() - started) / count

    timed(1)
    count = torch.tensor([min(max(int(_SECONDS_EACH / timed(1)), 1), 1000)])
    return timed(int(backend.all_reduce(backend.to_device(count), "max")))
