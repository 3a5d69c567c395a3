"""The Ascend backend, on torch_npu. It never imports `transfer_to_npu`, which patches the whole process."""

import functools
import os
from contextlib import AbstractContextManager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.libraries.extras import how_to_install
from xbackend.spec.intents import Intents

from ..accelerator import AcceleratorBackend, Driver, unavailable
from . import kernels
from .emulator.library import stand_in
from .variables import longest_wait_seconds


class AscendBackend(AcceleratorBackend):
    device_type = "npu"
    collectives = "hccl"

    def __init__(self, intents: Intents, library: Any, driver: Driver) -> None:
        """`library` is torch_npu."""
        super().__init__(intents, driver)
        self._library = library
        self.has_fused_adamw = intents.fused_kernels and driver.has_kernel("aten::_fused_adamw_", "PrivateUse1")
        if intents.fused_kernels:
            self.fused = FusedKernels(
                *(functools.partial(kernel, library) for kernel in (kernels.rms_norm, kernels.swiglu, kernels.rotary))
            )

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float64 and not dtype.is_complex and super().supports(dtype)

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor | None:
        return kernels.attention(self._library, query, key, value, *options) if self.intents.fused_kernels else None

    def _mask_dtype(self, query_dtype: torch.dtype) -> torch.dtype:
        return torch.bool  # An additive mask would take attention off its fused path.

    def profile(self, folder: str | Path) -> AbstractContextManager[object]:
        profiler = self._library.profiler
        trace: AbstractContextManager[object] = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), f"rank{self.rank}"),
        )
        return trace

    @property
    def group_timeout(self) -> timedelta:
        return timedelta(seconds=max(self.intents.timeout_seconds, longest_wait_seconds(os.environ)) + 30)

    def _select_device(self, local_rank: int) -> torch.device:
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if listed and len(listed.split(",")) != self.device_count():
            raise InputError(
                f"ASCEND_RT_VISIBLE_DEVICES={listed} gives only {self.device_count()} devices. CANN numbers them "
                "from 0 without gaps, which npu-smi may not. Correct backend.visible_devices or the variable."
            )
        device = super()._select_device(local_rank)
        self._api.set_compile_mode(jit_compile=False)
        # A private layout is no longer the flat memory that buckets and pieces are views of.
        self._api.config.allow_internal_format = False
        # HF32 is Ascend's reduced fp32, and is on for convolutions by default. torch's TF32 switches do not reach it.
        self._api.matmul.allow_hf32 = bool(self.intents.tf32)
        self._api.conv.allow_hf32 = bool(self.intents.tf32)
        return device


def _real() -> tuple[Any, Driver]:
    if find_spec("torch_npu") is None:
        raise InputError(unavailable("ascend", f"torch_npu is not installed. {how_to_install('ascend')}"))
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"torch_npu does not load ({error}); it needs CANN, with its set_env.sh sourced"
        raise InputError(unavailable("ascend", reason)) from None
    return torch_npu, Driver(torch_npu.npu)


def load(intents: Intents, emulate: bool) -> Backend:
    library, driver = stand_in() if emulate else _real()
    if not driver.api.is_available():
        reason = "no NPU is visible (check npu-smi info, and that ASCEND_RT_VISIBLE_DEVICES is in ascending order)"
        raise InputError(unavailable("ascend", reason))
    return AscendBackend(intents, library, driver)
