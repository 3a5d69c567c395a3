"""Keeping a VAE within the host's memory. Linux kills a process that runs short, where a device would refuse it."""

import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbackend.diffusion.compat import unfolds_its_input
from xbackend.hardware.host_memory import host_memory
from xbackend.kernels.tracer import Tracer

#: For the smaller kernels' own buffers.
_MARGIN = 1.2
#: The allocator keeps the memory of small tensors that are freed, up to about this much.
_MOST_KEPT_BYTES = 2**28
#: No VAE holds more copies of its widest layer at the picture's full size, even with a convolution's input unfolded.
_MOST_COPIES = 64


def run_within_host_memory(
    vae: Any, run: Callable[[Tensor], Tensor], inputs: Tensor, *, pixels: int, processes: int
) -> Tensor:
    """`run(inputs)`, which uses `vae`. Raises MemoryError in its place if whole frames would not fit the host.

    `pixels` counts those of all frames. `processes` on this host may be doing the same, and take turns if they must.
    """
    if inputs.device.type != "cpu" or vae.use_tiling:
        return run(inputs)
    share = host_memory().available_bytes / processes
    widest = max(weight.shape[0] for weight in vae.parameters() if weight.ndim)
    if _MOST_COPIES * widest * pixels * torch.float32.itemsize <= share:
        return run(inputs)
    needed = estimate_peak_bytes(run, inputs)
    if needed <= share:
        return run(inputs)
    with FileLock(Path(tempfile.gettempdir(), f"xbackend-vae-{os.getuid()}.lock")):
        if needed > host_memory().available_bytes:
            raise MemoryError(f"the VAE needs about {needed:,} bytes for whole frames")
        return run(inputs)


def estimate_peak_bytes(run: Callable[[Tensor], Tensor], inputs: Tensor) -> int:
    """The most that `run(inputs)` adds to this process's memory, from a pass on meta tensors."""
    shapes = inputs.to("meta")
    with torch.no_grad(), _FusedAttention(), _HostTracer() as tracer:
        run(shapes)
    peak: int = tracer.peak
    return math.ceil(_MARGIN * peak) + min(peak, _MOST_KEPT_BYTES)


class _HostTracer(Tracer):
    """It also counts what the CPU's convolutions hold while they run."""

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call(operator, args, kwargs)
        if operator is torch.ops.aten.convolution.default:
            self.peak = max(self.peak, self.live + result.nbytes + _workspace_bytes(args, result))
        return result


def _workspace_bytes(arguments: tuple[Any, ...], result: Tensor) -> int:
    inputs, weight = arguments[:2]
    if unfolds_its_input(*arguments):
        positions = result.numel() // result.shape[1]
        return int(inputs.nbytes + positions * weight[0].nbytes)
    # oneDNN works on copies in a layout of its own.
    return int(inputs.nbytes + weight.nbytes + result.nbytes)


class _FusedAttention(TorchFunctionMode):
    """On meta tensors torch would make the whole matrix of scores, which the CPU's kernel never holds."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention:
            return torch.empty_like(args[0] if args else kwargs["query"])
        return function(*args, **kwargs)
