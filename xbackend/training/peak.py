"""Finds a device's peak FLOPs per second, which is the denominator of the model FLOPs utilization (MFU)."""

import torch

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.family import DTYPES
from xbackend.hardware.table import Hardware, choose_platform_hardware, find_hardware_by_name
from xbackend.kernels.timing import Action, matmul_flops_per_second, seconds_of_each_call
from xbackend.runplan import Setup
from xbackend.spec.registry import backend_spec

#: The range of sizes of the square matrices that are timed.
_SMALLEST_SIDE = 64
_LARGEST_SIDE = 8192
#: A product that takes this long keeps the device busy, so no larger one is timed.
_LONG_ENOUGH_SECONDS = 0.002
_TIMED_CALLS = 9


def find_peak_flops(setup: Setup, backend: Backend) -> float:
    """Return one rank's peak operations per second: from the hardware table if it has the device, or else measured."""
    precision = setup.job.train.precision
    hardware = _look_up_accelerator(setup)
    if hardware is not None:
        return hardware.with_tf32_setting(setup.job).peak_flops(precision)
    return _measure_peak_flops(backend, DTYPES[precision])


def _look_up_accelerator(setup: Setup) -> Hardware | None:
    """Return the hardware table's row for the real accelerator that the run uses, if there is one."""
    spec = backend_spec(setup.platform)
    if setup.emulate or not spec.is_accelerator:
        return None

    name = setup.job.cluster.hardware
    try:
        named = find_hardware_by_name(name) if name else None
        return choose_platform_hardware(spec, named, setup.job)
    except InputError:
        # A table that cannot be read is no reason to stop a run.
        return None


def _measure_peak_flops(backend: Backend, dtype: torch.dtype) -> float:
    """Time ever larger matrix products until one keeps the device busy, and return the best rate."""

    def best_seconds(action: Action) -> float:
        return min(seconds_of_each_call(backend, action, calls=_TIMED_CALLS))

    best_rate = 0.0
    side = _SMALLEST_SIDE
    while side <= _LARGEST_SIDE:
        matrix = torch.ones(side, side, dtype=dtype, device=backend.device)
        rate = matmul_flops_per_second(backend, matrix, best_seconds)
        best_rate = max(best_rate, rate)

        product_seconds = 2 * side**3 / rate
        if product_seconds >= _LONG_ENOUGH_SECONDS:
            break
        side *= 2
    return best_rate
