"""The Ascend backend. Its `self._api` is `torch.npu`, or an emulator of that module under `--emulate`.

This module never imports torch_npu's `transfer_to_npu`, which would redirect `torch.cuda` for the whole process.
"""

import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.kernels.attention_options import AttentionOptions
from xbackend.kernels.grouped import GroupedKernels
from xbackend.libraries.extras import format_install_advice
from xbackend.spec.intents import Intents

from ..accelerator import AcceleratorBackend, Driver, make_unavailable_error
from . import kernels
from .emulator.library import emulated_npu_driver, emulated_torch_npu
from .kernels import TorchNpu
from .spec import SPEC
from .variables import longest_wait_seconds

#: A process group waits this much longer than HCCL does, so that HCCL has time to log the cause of a hang.
_TIMEOUT_MARGIN_SECONDS = 30
#: torch_npu has torch's version number. This is the oldest one whose attention is known to train sinks.
_FIRST_TORCH_WITH_SINKS = "2.13"


class AscendBackend(AcceleratorBackend):
    """A backend for Ascend NPUs, over HCCL."""

    device_type = "npu"
    collectives = SPEC.collectives

    def __init__(self, intents: Intents, torch_npu: TorchNpu, driver: Driver) -> None:
        super().__init__(intents, driver)
        self._torch_npu = torch_npu
        self.has_fused_adamw = intents.fused_kernels and driver.has_kernel("aten::_fused_adamw_", "PrivateUse1")
        if intents.fused_kernels:
            self.fused = FusedKernels(
                rms_norm=functools.partial(kernels.rms_norm, torch_npu),
                swiglu=functools.partial(kernels.swiglu, torch_npu),
                rotary=functools.partial(kernels.rotary, torch_npu),
                grouped=GroupedKernels(
                    multiply=functools.partial(kernels.multiply_groups, torch_npu),
                    sum_outer_products=functools.partial(kernels.sum_outer_products, torch_npu),
                ),
            )

    def supports(self, dtype: torch.dtype) -> bool:
        if dtype == torch.float64 or dtype.is_complex:
            return False
        return super().supports(dtype)

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
        """Compute attention with torch_npu's fused operator, or return None to fall back to torch's attention."""
        if not self.intents.fused_kernels:
            return None
        return kernels.attention(self._torch_npu, query, key, value, options)

    def _own_document_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, document_lengths: Sequence[int]
    ) -> Tensor | None:
        """Attend within all documents with torch_npu's fused operator, or return None to make a call for each."""
        if not self.intents.fused_kernels:
            return None
        return kernels.document_attention(self._torch_npu, query, key, value, options, document_lengths)

    def _own_sink_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        document_lengths: Sequence[int],
        sinks: Tensor,
    ) -> Tensor | None:
        """Compute attention with sinks by torch_npu's fused operator, or return None to compute it in blocks."""
        if not self.intents.fused_kernels or torch.__version__ < _FIRST_TORCH_WITH_SINKS:
            return None
        if document_lengths:
            return kernels.document_attention(self._torch_npu, query, key, value, options, document_lengths, sinks)
        return kernels.attention(self._torch_npu, query, key, value, options, sinks)

    def _mask_dtype(self, query_dtype: torch.dtype) -> torch.dtype:
        return torch.bool  # An additive mask would take attention off its fused path.

    def profile(self, folder: str | Path) -> AbstractContextManager[object]:
        profiler = self._torch_npu.profiler
        trace: AbstractContextManager[object] = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), f"rank{self.rank}"),
        )
        return trace

    @property
    def group_timeout(self) -> timedelta:
        """The timeout for process groups: the longer of the job's and HCCL's timeouts, plus a margin."""
        hccl_seconds = max(self.intents.timeout_seconds, longest_wait_seconds(os.environ))
        return timedelta(seconds=hccl_seconds + _TIMEOUT_MARGIN_SECONDS)

    def _require_listed_devices(self) -> None:
        """Raise InputError if CANN has silently dropped some of the devices that the environment lists."""
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if listed and len(listed.split(",")) != self.device_count():
            raise InputError(
                f"ASCEND_RT_VISIBLE_DEVICES={listed} gives only {self.device_count()} devices. CANN numbers them "
                "from 0 without gaps, which npu-smi may not. Correct backend.visible_devices or the variable."
            )

    def _select_device(self, local_rank: int) -> torch.device:
        """Make NPU `local_rank` the current device, set torch_npu's process-wide switches, and return the device."""
        self._require_listed_devices()
        device = super()._select_device(local_rank)

        # Compiling on the fly would compile again for each new shape.
        self._api.set_compile_mode(jit_compile=False)
        # A tensor in a private format is no longer the flat memory that buckets and shards are views of.
        self._api.config.allow_internal_format = False
        # HF32 is Ascend's reduced fp32, and is on for convolutions by default. torch's TF32 switches do not reach it.
        self._api.matmul.allow_hf32 = bool(self.intents.tf32)
        self._api.conv.allow_hf32 = bool(self.intents.tf32)
        return device


def _import_torch_npu() -> TorchNpu:
    """Return the real torch_npu, or raise InputError with the reason why it cannot be used."""
    if find_spec("torch_npu") is None:
        raise make_unavailable_error("ascend", f"torch_npu is not installed. {format_install_advice('ascend')}")
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"torch_npu does not load ({error}); it needs CANN, with its set_env.sh sourced"
        raise make_unavailable_error("ascend", reason) from None
    return torch_npu


def load(intents: Intents, emulate: bool) -> Backend:
    """Return the Ascend backend, on a CPU emulator if `emulate` is true. Raises InputError if no NPU can be used."""
    if emulate:
        torch_npu = emulated_torch_npu()
        driver = emulated_npu_driver(torch_npu.npu)
    else:
        torch_npu = _import_torch_npu()
        driver = Driver(torch_npu.npu)

    if not driver.api.is_available():
        reason = "no NPU is visible (check npu-smi info, and that ASCEND_RT_VISIBLE_DEVICES is in ascending order)"
        raise make_unavailable_error("ascend", reason)
    return AscendBackend(intents, torch_npu, driver)
