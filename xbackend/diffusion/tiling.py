"""Running a VAE on whole frames wherever that fits the device, and else in tiles, which change its results."""

import re
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

#: As CUDA, Ascend and the CPU's allocator say it. Some kernels also refuse tensors of more than 2**31 elements.
_DOES_NOT_FIT = re.compile("out of memory|can't allocate memory|32-bit index", re.IGNORECASE)


class Vae(Protocol):
    use_tiling: bool
    use_slicing: bool


def run_untiled_if_it_fits(vae: Vae, run: Callable[[], Tensor], before_tiling: Callable[[], None]) -> Tensor:
    """The result of `run`, which uses `vae`. `before_tiling` is called if it has to be run again in tiles."""
    vae.use_tiling = False
    result = _if_it_fits(run)
    if result is None and not vae.use_slicing:
        # One sample at a time gives the same result in less memory.
        vae.use_slicing = True
        result = _if_it_fits(run)
    if result is not None:
        return result
    before_tiling()
    vae.use_tiling = True
    return run()


def _if_it_fits(run: Callable[[], Tensor]) -> Tensor | None:
    """The next attempt must start after this has returned: until then, the traceback holds the failed one's tensors."""
    try:
        return run()
    except MemoryError:
        return None
    except RuntimeError as error:
        if not _DOES_NOT_FIT.search(str(error)):
            raise
        return None
