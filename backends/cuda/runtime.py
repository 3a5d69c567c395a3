"""The CUDA backend."""

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.spec.intents import Intents

from ..accelerator import AcceleratorBackend, Driver, unavailable
from ..emulation import CudaStandIn, stand_in_driver


class CudaBackend(AcceleratorBackend):
    device_type = "cuda"
    collectives = "nccl"

    def __init__(self, intents: Intents, driver: Driver) -> None:
        super().__init__(intents, driver)
        if intents.fused_kernels:
            self.fused = FusedKernels(rms_norm=_rms_norm)

    def _select_device(self, local_rank: int) -> torch.device:
        if self.intents.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = self.intents.tf32
            torch.backends.cudnn.allow_tf32 = self.intents.tf32
        return super()._select_device(local_rank)

    def _fuses_grouped_heads(self, dtype: torch.dtype, masked: bool) -> bool:
        # Only the flash kernel is sure to take grouped heads. Elsewhere torch may pick the quadratic path.
        return dtype != torch.float32 and not masked and self._api.get_device_capability() >= (8, 0)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """torch's is one kernel on CUDA, where both have one type."""
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps) if weight.dtype == x.dtype else None


def load(intents: Intents, emulate: bool) -> Backend:
    if emulate:
        return CudaBackend(intents, stand_in_driver(CudaStandIn()))
    if not torch.backends.cuda.is_built():
        raise InputError(unavailable("cuda", f"torch {torch.__version__} was built without CUDA"))
    if torch.cuda.device_count() == 0:
        raise InputError(unavailable("cuda", "no GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES)"))
    return CudaBackend(intents, Driver(torch.cuda))
