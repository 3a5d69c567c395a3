"""`xb train`: check the machine, settle the job, then start workers or become one."""

import os
import tempfile
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model
from xbackend.job.rehearsal import is_network_variable, rehearsal
from xbackend.job.schema import Job
from xbackend.launch.environment import apply_environment, job_request
from xbackend.launch.plan import plan_run
from xbackend.launch.ranks import Placement, launcher_placement
from xbackend.launch.workers import preload, run_workers
from xbackend.messages import note
from xbackend.spec.backend import BackendSpec
from xbackend.spec.engine import engine_spec
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec, family_specs, load_object

_WORKER = "xbackend.training.run:run_worker"


def train(
    file: JobFile, spec: BackendSpec, emulate: bool, rehearse: bool, devices: int | None, output: str | None
) -> None:
    """`devices` and `output` are the options as typed, which a rehearsal obeys where it ignores the job's keys."""
    placement = launcher_placement()
    if placement is not None:
        file = replace(file, job=_fit_to_launcher(file.job, placement, devices))
    elif file.job.cluster.nodes > 1 and not rehearse:
        raise InputError(
            f"cluster.nodes is {file.job.cluster.nodes}, but `xb train` starts workers on this machine only. "
            "Run the script from `xb render` on every node, or use --set cluster.nodes=1."
        )
    if rehearse:
        for name in [name for name in os.environ if is_network_variable(name)]:
            del os.environ[name]
    # The variables come first, since they decide which devices are visible.
    request = job_request((rehearsal(file, devices) if rehearse else file).job)
    for text in apply_environment(spec, request, shell_wins=file.from_script):
        note(text)
    preload(
        [_WORKER, spec.runtime, engine_spec(file.job.parallel.engine).runtime, *(s.runtime for s in family_specs())]
    )
    available = _available_devices(spec, request.intents, emulate, placement)

    if rehearse:
        file = rehearsal(file, placement.world_size if placement else devices, available)
        folder = output or tempfile.mkdtemp(prefix="xb-rehearsal-")
        file = replace(file, job=file.job.with_values(output={"dir": folder}, data={"cache": f"{folder}/cache"}))
    elif file.is_demo and available == 1 and devices is None:
        file = replace(file, job=file.job.with_values(cluster={"devices_per_node": 1}))
    model = resolve_model(file)
    file = replace(file, job=settle_layout(file.job, model.sizes, available))
    plan = plan_run(file, model, spec.name, emulate, rehearse)
    if placement is None:
        run_workers(plan.job.world_size, _WORKER, plan)
    else:
        load_object(_WORKER)(placement, plan)


def _fit_to_launcher(job: Job, placement: Placement, devices: int | None) -> Job:
    """The workers exist already, so their number is the launcher's to say."""
    cluster, world = job.cluster, placement.world_size
    if cluster.devices_per_node and job.world_size == world:
        return job
    if devices is not None:
        raise InputError(f"--devices is {devices}, but the launcher started {world} workers. Leave --devices out.")
    if cluster.devices_per_node:
        note(f"the launcher started {world} workers: using those in place of the job's {job.world_size}")
    per_node = placement.local_size if world % placement.local_size == 0 else 1
    return job.with_values(cluster={"nodes": world // per_node, "devices_per_node": per_node})


def _available_devices(spec: BackendSpec, intents: Intents, emulate: bool, placement: Placement | None) -> int | None:
    """How many devices this machine has, where that is a limit. Raises InputError if it lacks the platform."""
    if placement is not None:
        spec.load(intents, emulate)  # Each worker checks for its own device as it starts.
    elif spec.is_accelerator and not emulate:
        # Asked in a worker, since a process that has touched the device holds memory on it from then on.
        count: int | None = run_workers(1, f"{__name__}:count_devices", spec.name, intents)[0]
        return count
    return None


def count_devices(placement: Placement, platform: str, intents: Intents) -> int | None:
    return backend_spec(platform).load(intents).device_count()
