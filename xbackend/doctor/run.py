"""The doctor's checks in order. This process loads no torch, which may be what is broken."""

import os
from collections.abc import Iterator

from xbackend.doctor import installs
from xbackend.doctor.training import check_training
from xbackend.errors import InputError, RunError
from xbackend.job.plugin_groups import ENGINES, TASKS
from xbackend.launch.environment import apply_environment
from xbackend.launch.machine import available_devices, prepare_workers
from xbackend.launch.workers import run_workers
from xbackend.ranks import launcher_rank_info
from xbackend.spec.backend import BackendSpec, Request
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_specs, load_object, plugin_problems

_WORKER = "xbackend.doctor.trial:try_device"
#: With less patience than a run has.
_INTENTS = Intents(timeout_seconds=120, connect_timeout_seconds=120)
_TRIAL_SECONDS = 600


def diagnose(spec: BackendSpec, emulate: bool, devices: int | None) -> Iterator[Diagnosis]:
    shell_variables = dict(os.environ)
    has_errors = False
    for diagnosis in _installation(spec, emulate):
        has_errors |= diagnosis.status == "error"
        yield diagnosis
    loading = installs.torch_import()
    yield loading
    if loading.status == "error":
        yield Diagnosis("unknown", "devices", "not tried, since torch does not load")
        return

    try:
        apply_environment(spec, Request(_INTENTS))
        rank_info = launcher_rank_info()
        if rank_info:
            ranks = rank_info.local_size
            trial = load_object(_WORKER)(rank_info, spec.name, emulate, _INTENTS)
        else:
            prepare_workers(spec, emulate, [_WORKER])
            ranks = devices or available_devices(spec, _INTENTS, emulate, None) or 2
            trial = run_workers(ranks, _WORKER, spec.name, emulate, _INTENTS, timeout=_TRIAL_SECONDS)[0]
    except (InputError, RunError) as error:
        yield Diagnosis("error", "devices", str(error))
        return
    yield from trial

    if has_errors or any(diagnosis.status == "error" for diagnosis in trial):
        yield Diagnosis("unknown", "training", "not tried while there are errors above")
    elif rank_info is None or rank_info.local_rank == 0:
        yield from check_training(spec.name, emulate=emulate, devices=ranks, variables=shell_variables)


def _installation(spec: BackendSpec, emulate: bool) -> Iterator[Diagnosis]:
    yield from installs.libraries()
    yield from (Diagnosis("warning", "plug-ins", problem) for problem in plugin_problems(ENGINES, TASKS))
    for other in backend_specs():
        yield from other.diagnose_install(is_needed=other is spec and not emulate)
    variables = list(spec.diagnose_variables(os.environ))
    yield from variables or [Diagnosis("ok", "variables", f"none conflicts on {spec.name}")]
