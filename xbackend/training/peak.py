"""The rate of arithmetic that MFU is a share of."""

import contextlib
import itertools
import time

import torch

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.family import DTYPES
from xbackend.hardware.table import hardware_on, named_hardware
from xbackend.runplan import Setup
from xbackend.spec.registry import backend_spec

_SHORTEST_SECONDS, _LARGEST_SIDE = 0.002, 8192


def peak_flops(setup: Setup, backend: Backend) -> float:
    """Of one rank: an accelerator's from the hardware table, or else the best of products that are timed now."""
    spec, precision, named = backend_spec(setup.platform), setup.job.train.precision, setup.job.cluster.hardware
    if spec.is_accelerator and not setup.emulate:
        with contextlib.suppress(InputError):
            if row := hardware_on(spec, named_hardware(named) if named else None, setup.job):
                return row.set_for(setup.job).peak_flops(precision)
    side, seconds, best = 64, 0.0, 0.0
    while seconds < _SHORTEST_SECONDS and side <= _LARGEST_SIDE:
        seconds = _product_seconds(backend, side, DTYPES[precision])
        side, best = 2 * side, max(best, 2 * side**3 / seconds)
    return best


def _product_seconds(backend: Backend, side: int, dtype: torch.dtype) -> float:
    """The best of a few."""
    matrix, ends = torch.ones(side, side, dtype=dtype, device=backend.device), []
    for _ in range(10):
        with backend.computing():
            torch.mm(matrix, matrix.t())
        backend.synchronize()
        ends.append(time.perf_counter())
    return min(end - start for start, end in itertools.pairwise(ends))
