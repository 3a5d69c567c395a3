"""The CUDA backend. Its `self._api` is `torch.cuda`, or an emulator of that module under `--emulate`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.fused import FusedKernels
from xbackend.kernels.attention_options import AttentionOptions
from xbackend.kernels.torch_grouped import TORCH_GROUPED_KERNELS
from xbackend.spec.intents import Intents

from ..accelerator import AcceleratorBackend, Driver, make_unavailable_error
from ..emulation import CudaEmulator, emulated_driver
from . import kernels
from .spec import SPEC

_AMPERE_CAPABILITY = (8, 0)


class CudaBackend(AcceleratorBackend):
    """A backend for NVIDIA GPUs, over NCCL."""

    device_type = "cuda"
    collectives = SPEC.collectives

    def __init__(self, intents: Intents, driver: Driver) -> None:
        super().__init__(intents, driver)
        if intents.fused_kernels:
            self.fused = FusedKernels(rms_norm=kernels.rms_norm, grouped=TORCH_GROUPED_KERNELS)

    def supports(self, dtype: torch.dtype) -> bool:
        # By default torch's `is_bf16_supported` also counts older GPUs, which only emulate bf16.
        if dtype == torch.bfloat16:
            return self._is_ampere_or_later()
        return True

    def _is_ampere_or_later(self) -> bool:
        return bool(self._api.get_device_capability() >= _AMPERE_CAPABILITY)

    def _select_device(self, local_rank: int) -> torch.device:
        """Set torch's TF32 switches from the job, make GPU `local_rank` the current device, and return it."""
        # Both switches are set either way: cuDNN's is on by default, and NVIDIA's containers turn the other on.
        torch.backends.cuda.matmul.allow_tf32 = bool(self.intents.tf32)
        torch.backends.cudnn.allow_tf32 = bool(self.intents.tf32)
        return super()._select_device(local_rank)

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
        """Compute sliding-window attention with FlashAttention, or return None to fall back to torch's attention."""
        # Only a sliding window needs a kernel of our choosing. For all else, torch picks a fused one by itself.
        if options.window is None or options.window >= key.shape[2] or not self._may_call_flash_attention():
            return None
        return kernels.flash_attention(query, key, value, options)

    def _own_document_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, document_lengths: Sequence[int]
    ) -> Tensor | None:
        """Attend within all documents in one FlashAttention call, or return None to make a call for each."""
        if not self._may_call_flash_attention():
            return None
        return kernels.flash_attention(query, key, value, options, document_lengths)

    def _own_sink_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        document_lengths: Sequence[int],
        sinks: Tensor,
    ) -> Tensor | None:
        """Compute attention with sinks in one FlashAttention call, or return None to compute it in blocks."""
        if not self._may_call_flash_attention():
            return None
        return kernels.flash_attention(query, key, value, options, document_lengths, sinks)

    def _may_call_flash_attention(self) -> bool:
        return self.intents.fused_kernels and self._is_ampere_or_later()

    def _fuses_grouped_heads(self, dtype: torch.dtype, masked: bool) -> bool:
        """Return whether torch's attention stays on a fused kernel when keys have fewer heads than queries."""
        # Only the flash kernel is sure to take grouped heads. Elsewhere torch may pick the quadratic path.
        return dtype != torch.float32 and not masked and self._is_ampere_or_later()


def load(intents: Intents, emulate: bool) -> Backend:
    """Return the CUDA backend, on a CPU emulator if `emulate` is true. Raises InputError if no GPU can be used."""
    if emulate:
        return CudaBackend(intents, emulated_driver(CudaEmulator()))
    if not torch.backends.cuda.is_built():
        raise make_unavailable_error("cuda", f"torch {torch.__version__} was built without CUDA")
    if torch.cuda.device_count() == 0:
        raise make_unavailable_error("cuda", "no GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES)")
    return CudaBackend(intents, Driver(torch.cuda))
