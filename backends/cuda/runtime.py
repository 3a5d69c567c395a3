"""The CUDA backend."""

from typing import Any

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.spec.intents import Intents

from ..accelerator import AcceleratorBackend, Driver, unavailable
from ..emulation import CudaEmulator, stand_in_driver
from . import kernels


class CudaBackend(AcceleratorBackend):
    device_type = "cuda"
    collectives = "nccl"

    def __init__(self, intents: Intents, driver: Driver) -> None:
        super().__init__(intents, driver)
        if intents.fused_kernels:
            self.fused = FusedKernels(rms_norm=kernels.rms_norm)

    def supports(self, dtype: torch.dtype) -> bool:
        # By default torch's `is_bf16_supported` also counts older cards, which only emulate bf16.
        return dtype != torch.bfloat16 or self._is_ampere_or_later()

    def _is_ampere_or_later(self) -> bool:
        return bool(self._api.get_device_capability() >= (8, 0))

    def _select_device(self, local_rank: int) -> torch.device:
        # Both are set either way: cuDNN's is on by default, and NVIDIA's containers turn the other on.
        torch.backends.cuda.matmul.allow_tf32 = bool(self.intents.tf32)
        torch.backends.cudnn.allow_tf32 = bool(self.intents.tf32)
        return super()._select_device(local_rank)

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor | None:
        _, window, scale, dropout = options
        needs_window = window is not None and window < key.shape[2]
        if not needs_window or dropout or not self.intents.fused_kernels or not self._is_ampere_or_later():
            return None
        return kernels.windowed_attention(query, key, value, window=window, scale=scale)

    def _fuses_grouped_heads(self, dtype: torch.dtype, masked: bool) -> bool:
        # Only the flash kernel is sure to take grouped heads. Elsewhere torch may pick the quadratic path.
        return dtype != torch.float32 and not masked and self._is_ampere_or_later()


def load(intents: Intents, emulate: bool) -> Backend:
    if emulate:
        return CudaBackend(intents, stand_in_driver(CudaEmulator()))
    if not torch.backends.cuda.is_built():
        raise InputError(unavailable("cuda", f"torch {torch.__version__} was built without CUDA"))
    if torch.cuda.device_count() == 0:
        raise InputError(unavailable("cuda", "no GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES)"))
    return CudaBackend(intents, Driver(torch.cuda))
