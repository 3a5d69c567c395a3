"""Runs a VAE on whole frames wherever that fits the device, and else in tiles, which change its results a little."""

import re
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

#: How the allocators of devices and of the CPU fail. Some kernels also refuse tensors of more than 2**31 elements.
_DOES_NOT_FIT = re.compile("out of memory|can't allocate memory|32-bit index", re.IGNORECASE)


class TileableVae(Protocol):
    """The two switches with which a diffusers VAE saves memory."""

    use_tiling: bool
    use_slicing: bool


def run_untiled_if_it_fits(vae: TileableVae, run: Callable[[], Tensor], before_tiling: Callable[[], None]) -> Tensor:
    """Return the result of `run`, which uses `vae`, and retry with less memory if it runs out.

    The attempts are whole frames, then one sample at a time ("slicing"), then tiles. `before_tiling` is called before
    the last attempt. The VAE's `use_slicing` and `use_tiling` keep the values of the attempt that succeeded.
    """
    vae.use_tiling = False
    result = _try_to_run(run)

    if result is None and not vae.use_slicing:
        # One sample at a time gives the same result in less memory.
        vae.use_slicing = True
        result = _try_to_run(run)
    if result is not None:
        return result

    before_tiling()
    vae.use_tiling = True
    return run()


def _try_to_run(run: Callable[[], Tensor]) -> Tensor | None:
    """Return the result of `run`, or None if it runs out of memory.

    The next attempt must start only after this has returned: until then, the traceback holds the failed one's tensors.
    """
    try:
        return run()
    except MemoryError:
        return None
    except RuntimeError as error:
        if not _DOES_NOT_FIT.search(str(error)):
            raise
        return None
