"""Runs the checks of `xb doctor` in order.

The checks that need torch run in other processes, because torch may be what is broken. The exception is a doctor that a
launcher such as torchrun has started, which checks its device in its own process.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from xbackend.doctor import installs
from xbackend.doctor.training import check_training
from xbackend.errors import InputError, RunError
from xbackend.job.plugin_groups import ENGINES, TASKS
from xbackend.launch.environment import apply_environment
from xbackend.launch.machine import available_devices, preload_worker_modules
from xbackend.launch.workers import run_workers
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.spec.backend import BackendSpec, Request
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_specs, load_object, plugin_problems

_WORKER = "xbackend.doctor.trial:check_device"
#: The `[backend]` settings for the device checks, whose timeouts are shorter than those of a training run.
_BACKEND_SETTINGS = Intents(timeout_seconds=120, connect_timeout_seconds=120)
_WORKER_TIMEOUT_SECONDS = 600
#: The number of workers on a platform without a device count, such as the CPU. Two are enough to test collectives.
_DEFAULT_RANKS = 2


@dataclass(frozen=True)
class _DeviceResults:
    """The results of checking collectives and kernels on the devices."""

    #: The ranks on this machine that took part.
    local_ranks: int
    diagnoses: list[Diagnosis]


def diagnose(spec: BackendSpec, emulate: bool, devices: int | None) -> Iterator[Diagnosis]:
    """Check the installation, then the devices, then a toy training. Each diagnosis is yielded as it is made.

    The devices are skipped if torch does not import, and the training is skipped after any error. `devices` is the
    number of workers to start, or None for one per available device. This sets the platform's variables in
    `os.environ`.
    """
    # The device checks set variables, which the toy training must not inherit.
    shell_variables = dict(os.environ)

    diagnoses = []
    for diagnosis in _check_installation(spec, emulate):
        diagnoses.append(diagnosis)
        yield diagnosis

    torch_import = installs.check_torch_import()
    yield torch_import
    if torch_import.status == "error":
        yield Diagnosis("unknown", "devices", "not tried, since torch does not load")
        return

    try:
        apply_environment(spec, Request(_BACKEND_SETTINGS))
        rank_info = launcher_rank_info()
        device_results = _check_devices(spec, rank_info, emulate=emulate, devices=devices)
    except (InputError, RunError) as error:
        yield Diagnosis("error", "devices", str(error))
        return
    diagnoses += device_results.diagnoses
    yield from device_results.diagnoses

    if any(diagnosis.status == "error" for diagnosis in diagnoses):
        yield Diagnosis("unknown", "training", "not tried while there are errors above")
    elif rank_info is None or rank_info.local_rank == 0:
        yield from check_training(
            spec.name, emulate=emulate, devices=device_results.local_ranks, variables=shell_variables
        )


def _check_installation(spec: BackendSpec, emulate: bool) -> Iterator[Diagnosis]:
    """Check the libraries, the plug-ins, each platform's own install, and the environment variables."""
    yield from installs.check_libraries()

    for problem in plugin_problems(ENGINES, TASKS):
        yield Diagnosis("warning", "plug-ins", problem)

    for platform in backend_specs():
        is_needed = platform is spec and not emulate
        yield from platform.diagnose_install(is_needed=is_needed)

    conflicts = list(spec.diagnose_variables(os.environ))
    yield from conflicts
    if not conflicts:
        yield Diagnosis("ok", "variables", f"none conflicts on {spec.name}")


def _check_devices(
    spec: BackendSpec, rank_info: RankInfo | None, *, emulate: bool, devices: int | None
) -> _DeviceResults:
    """Check collectives and kernels: in this process if a launcher has made it a rank, or else in new workers."""
    if rank_info is not None:
        check_device = load_object(_WORKER)
        return _DeviceResults(rank_info.local_size, check_device(rank_info, spec.name, emulate, _BACKEND_SETTINGS))

    preload_worker_modules(spec, emulate, [_WORKER])
    ranks = devices or available_devices(spec, _BACKEND_SETTINGS, emulate, None) or _DEFAULT_RANKS
    diagnoses_by_rank = run_workers(
        ranks, _WORKER, spec.name, emulate, _BACKEND_SETTINGS, timeout=_WORKER_TIMEOUT_SECONDS
    )
    return _DeviceResults(ranks, diagnoses_by_rank[0])
