"""Getting this machine ready for a job's workers, and starting them or becoming one."""

import os
import socket
from dataclasses import dataclass, replace
from typing import Any

from xbackend.errors import InputError
from xbackend.job.checks import note_layout_problems, require_settled
from xbackend.job.engine import choose_engine
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model_offline
from xbackend.job.rehearsal import is_network_variable, rehearsal
from xbackend.job.schema import Job
from xbackend.launch.environment import apply_environment, job_request
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers
from xbackend.messages import note
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.spec.backend import BackendSpec
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec, family_spec, family_specs, is_built_in, load_object


@dataclass(frozen=True)
class Machine:
    #: `module:function`, which takes a `RankInfo` first.
    worker: str
    #: Where a launcher put this process, if one did.
    rank_info: RankInfo | None
    #: How many devices there are, where that is a limit.
    available: int | None

    def run(self, ranks: int, *arguments: Any) -> Any:
        """The result of the first worker, or under a launcher that of this process."""
        if self.rank_info is None:
            return run_workers(ranks, self.worker, *arguments)[0]
        return load_object(self.worker)(self.rank_info, *arguments)


def prepare_machine(
    file: JobFile, spec: BackendSpec, worker: str, emulate: bool, rehearse: bool, devices: int | None
) -> tuple[JobFile, Machine]:
    """Set the variables and check the platform. The job comes back with its engine, and at toy size to rehearse."""
    rank_info = launcher_rank_info()
    if not rehearse:
        require_settled(file.job)
        file = replace(file, job=_without_absent_interface(file.job))
    job = choose_engine(file.job)
    file = replace(file, job=_fit_to_launcher(job, rank_info, devices) if rank_info else job)
    if rehearse:
        if devices is None and rank_info is None:
            note_layout_problems(job)
        for name in [name for name in os.environ if is_network_variable(name)]:
            del os.environ[name]
    # The variables come first, since they decide which devices are visible.
    request = job_request((rehearsal(file, devices) if rehearse else file).job)
    rendered = None
    if file.rendered:
        engine = file.rendered.parallel.engine or job.parallel.engine
        rendered = job_request(file.rendered.with_values(parallel={"engine": engine}))
    for text in apply_environment(spec, request, rendered):
        note(text)
    prepare_workers(spec, emulate, [worker, engine_spec(job.parallel.engine).runtime, *_runtimes(file)])
    available = available_devices(spec, request.intents, emulate, rank_info)
    if rehearse:
        file = rehearsal(file, rank_info.world_size if rank_info else devices, available)
    elif file.is_demo and available == 1 and devices is None:
        file = replace(file, job=file.job.with_values(cluster={"devices_per_node": 1}))
    return file, Machine(worker, rank_info, available)


def prepare_workers(spec: BackendSpec, emulate: bool, objects: list[str]) -> None:
    """Every command calls this before it starts workers, with the `module:name` paths that they will load.

    Workers that take a device are never forks. A plug-in's modules may fail to load, so they are left to the workers.
    """
    if emulate or not spec.is_accelerator:
        preload(filter(is_built_in, [spec.runtime, *objects]))


def _without_absent_interface(job: Job) -> Job:
    """A job from another site names an interface that one node does not need."""
    wanted, present = job.backend.interface, [name for _, name in socket.if_nameindex()]
    if not wanted or job.cluster.nodes > 1 or wanted[0] == "^":
        return job
    if any(name.startswith(tuple(wanted.lstrip("=").split(","))) for name in present):
        return job
    note(f"dropped backend.interface: this machine has no {wanted}, and one node needs none")
    return job.with_values(backend={"interface": None})


def _runtimes(file: JobFile) -> list[str]:
    """Of the job's family, as far as that is known here. Importing another's library would cost seconds."""
    try:
        model = resolve_model_offline(file)
        specs = [model.family] if model else [family_spec(file.job.model.family)] if file.job.model.family else []
    except InputError:
        return []  # It is raised again where the model is resolved.
    return [spec.runtime for spec in specs or family_specs()]


def _fit_to_launcher(job: Job, rank_info: RankInfo, devices: int | None) -> Job:
    """The workers exist already, so their number is the launcher's to say."""
    cluster, world = job.cluster, rank_info.world_size
    if cluster.devices_per_node and job.world_size == world:
        return job
    if devices is not None:
        raise InputError(f"--devices is {devices}, but the launcher started {world} workers. Leave --devices out.")
    if cluster.devices_per_node:
        note(f"the launcher started {world} workers: using those in place of the job's {job.world_size}")
    per_node = rank_info.local_size if world % rank_info.local_size == 0 else 1
    return job.with_values(cluster={"nodes": world // per_node, "devices_per_node": per_node, "min_nodes": None})


def available_devices(spec: BackendSpec, intents: Intents, emulate: bool, rank_info: RankInfo | None) -> int | None:
    """How many devices this machine has, where that is a limit. Raises InputError if it lacks the platform."""
    if rank_info is not None:
        spec.load(intents, emulate)  # Each worker checks for its own device as it starts.
    elif spec.is_accelerator and not emulate:
        # Asked in a worker, since a process that has touched the device holds memory on it from then on.
        count: int | None = run_workers(1, f"{__name__}:count_devices", spec.name, intents)[0]
        return count
    return None


def count_devices(rank_info: RankInfo, platform: str, intents: Intents) -> int | None:
    return backend_spec(platform).load(intents).device_count()
