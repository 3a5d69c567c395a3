"""Keeps a VAE that runs on the CPU from exhausting the host's memory.

On an accelerator, a failed allocation raises an error, after which the caller retries in tiles. On the CPU, Linux kills
the process instead. So this module estimates the peak memory beforehand, and raises MemoryError itself. The estimate
uses a `Tracer`, which runs operators on the meta device and counts their `live_bytes` and `peak_bytes`.
"""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbackend.diffusion.family import StockVae
from xbackend.hardware.host_memory import host_memory
from xbackend.kernels.tracer import Tracer
from xbackend.libraries.torch_compat import convolution_unfolds_input

#: The estimate is raised by this factor, for the buffers of the smaller kernels.
_SAFETY_FACTOR = 1.2
#: The allocator keeps the memory of small tensors that are freed, up to about this much.
_MAX_RETAINED_BYTES = 2**28
#: No VAE holds more copies of its widest layer at the picture's full size, even with a convolution's input unfolded.
_MAX_ACTIVATION_COPIES = 64


def run_within_host_memory(
    vae: StockVae, run: Callable[[Tensor], Tensor], inputs: Tensor, *, pixel_count: int, processes: int
) -> Tensor:
    """Return `run(inputs)`, or raise MemoryError beforehand if it would not fit in the host's memory.

    Nothing is checked on an accelerator, or if the VAE already uses tiles. A call that needs more than this process's
    share of the memory takes a host-wide file lock, so that such calls run one at a time.

    Args:
        vae: The autoencoder that `run` uses.
        run: Encodes or decodes `inputs`. It may also be called once with a meta tensor.
        inputs: The pixels or the latents.
        pixel_count: The number of pixels in all frames of the batch, at full resolution.
        processes: How many processes on this host may run a VAE at the same time.
    """
    if not inputs.is_cpu or vae.use_tiling:
        return run(inputs)

    # A crude upper bound spares small inputs the slower estimate.
    own_share = host_memory().available_bytes / processes
    widest_layer = max(weight.shape[0] for weight in vae.parameters() if weight.ndim)
    upper_bound = _MAX_ACTIVATION_COPIES * widest_layer * pixel_count * torch.float32.itemsize
    if upper_bound <= own_share:
        return run(inputs)

    needed = estimate_peak_bytes(run, inputs)
    if needed <= own_share:
        return run(inputs)

    lock_path = Path(tempfile.gettempdir(), f"xbackend-vae-{os.getuid()}.lock")
    with FileLock(lock_path):
        if needed > host_memory().available_bytes:
            raise MemoryError(f"the VAE needs about {needed:,} bytes for whole frames")
        return run(inputs)


def estimate_peak_bytes(run: Callable[[Tensor], Tensor], inputs: Tensor) -> int:
    """Estimate the most that `run(inputs)` adds to this process's memory, from a pass on the meta device."""
    meta_inputs = inputs.to("meta")
    with torch.no_grad(), _FusedAttention(), _HostTracer() as tracer:
        run(meta_inputs)

    peak: int = tracer.peak_bytes
    return math.ceil(_SAFETY_FACTOR * peak) + min(peak, _MAX_RETAINED_BYTES)


class _HostTracer(Tracer):
    """Tracks the peak bytes of live tensors, and adds what the CPU's convolutions hold while they run."""

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call(operator, args, kwargs)
        if operator is torch.ops.aten.convolution.default:
            during_call = self.live_bytes + result.nbytes + _estimate_convolution_workspace(args, result)
            self.peak_bytes = max(self.peak_bytes, during_call)
        return result


def _estimate_convolution_workspace(arguments: Sequence[Any], result: Tensor) -> int:
    """Return the temporary memory of an `aten.convolution` with these `arguments` on the CPU."""
    inputs: Tensor = arguments[0]
    weight: Tensor = arguments[1]

    if convolution_unfolds_input(*arguments):
        # The unfolded input has one filter's worth of values for each position of the output.
        output_channels = result.shape[1]
        positions = result.numel() // output_channels
        return inputs.nbytes + positions * weight[0].nbytes

    # oneDNN works on copies in a layout of its own.
    return inputs.nbytes + weight.nbytes + result.nbytes


class _FusedAttention(TorchFunctionMode):
    """Replaces attention by an empty output. The meta kernel builds the full score matrix; the CPU kernel does not."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not nn.functional.scaled_dot_product_attention:
            return function(*args, **kwargs)

        query = args[0] if args else kwargs["query"]
        return torch.empty_like(query)
