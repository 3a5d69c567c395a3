"""Turn a loaded job into one that is ready to start on this machine. `xb train` and `xb verify` both use this.

`resolve_job` takes these steps:

1. It sets the variables of the job's `[env]`, since they can say where models are cached.
2. It resolves the model. In a rehearsal (`--rehearse`), a toy model takes its place.
3. It chooses what the job leaves open: the keys that are "auto", the engine, and the number of devices.
4. It checks the layout against the model and the machine, and has it proved at toy size if the model needs that.

`xbackend.runplan` then adds the data, the weights and the checkpoint to resume. Throughout, `rank_info` is this
process's rank if an external launcher such as torchrun started it, and otherwise None.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

from xbackend.errors import InputError
from xbackend.job.checks import require_no_unsettled_keys, resolve_layout, warn_if_real_layout_is_invalid
from xbackend.job.engine import choose_engine
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, resolve_model
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.rehearsal import is_network_variable, toy_job, with_toy_devices
from xbackend.job.schema import Job
from xbackend.launch.environment import apply_job_variables
from xbackend.launch.fitting import resolve_auto_keys
from xbackend.launch.machine import Machine, open_machine
from xbackend.launch.options import LaunchOptions
from xbackend.launch.proof import require_proof
from xbackend.messages import note
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.spec.registry import load_object
from xbackend.training.trackers import require_trackers

#: This function loads torch, so it is imported only where it runs.
CHECK_TRAINED_PARAMETERS = "xbackend.training.trained_parameters:check_trained_parameters"


@dataclass(frozen=True)
class ResolvedJob:
    """A job that has passed every check that needs no data, with the machine that will run it."""

    #: The job, with its engine, number of devices and global batch size filled in.
    file: JobFile
    model: ResolvedModel
    machine: Machine


def resolve_job(
    file: JobFile, options: LaunchOptions, *, worker: str, simplify: Callable[[Job], Job] | None = None
) -> ResolvedJob:
    """Resolve and check a job, and set this process's variables for it. Raises InputError if it cannot run here.

    `worker` is the `module:function` that the ranks will run. `simplify` removes settings from the job once its
    layout has been chosen, so that `xb verify` tests the layout that `xb train` would use.
    """
    rank_info = launcher_rank_info()
    apply_job_variables(file)

    model = None
    if not options.rehearse:
        require_no_unsettled_keys(file.job)
        model = resolve_model(file)

    file = resolve_auto_keys(file, options.platform, is_toy=options.is_toy, model=model)
    if simplify:
        file = replace(file, job=simplify(file.job))
    file = replace(file, job=adapt_job_to_machine(file.job, options, rank_info))

    if model is None:
        # A rehearsal gets its layout as the real job would, and only now shrinks to toy size.
        file = _start_rehearsal(file, options, rank_info)
        model = resolve_model(file)

    machine = open_machine(file, model, options, worker=worker)
    job = _adapt_device_count(file, options, machine)
    job = resolve_layout(job, model.sizes, machine.visible_device_count)

    require_trackers(job)
    if reason_for_unsharded_state(job):
        # A worker tries the optimizer, so that the process that supervises the run loads no torch.
        machine.run_on_one_rank(f"{__name__}:try_optimizer", job)
    if trains_chosen_parameters(job, model):
        machine.run_on_one_rank(CHECK_TRAINED_PARAMETERS, job, model)
    require_proof(job, model)
    return ResolvedJob(file=replace(file, job=job), model=model, machine=machine)


def trains_chosen_parameters(job: Job, model: ResolvedModel) -> bool:
    """Return whether the job has patterns that may match nothing, or may leave a pipeline stage nothing to train."""
    if model.lora is None:
        return bool(model.freeze)
    has_targets_on_pipeline = bool(model.lora.targets) and job.parallel.pp > 1
    return bool(model.lora.train_modules) or has_targets_on_pipeline


def try_optimizer(rank_info: RankInfo | None, job: Job) -> None:
    """Raise InputError if the job's optimizer cannot make an update of a tiny model with the job's options."""
    load_object("xbackend.engines.optimizers.trial:try_optimizer")(job)


def adapt_job_to_machine(job: Job, options: LaunchOptions, rank_info: RankInfo | None) -> Job:
    """Choose the job's engine, adopt the launcher's number of workers, and drop a network interface that is absent."""
    if not options.rehearse:
        job = _without_absent_interface(job)
    job = choose_engine(job)
    if rank_info:
        job = _adopt_launcher_world_size(job, rank_info, options.devices)
    return job


def _without_absent_interface(job: Job) -> Job:
    """Drop `backend.interface` from a single-node job if this machine has no such interface.

    This lets a job that was written for another cluster run here. One node needs no network.
    """
    wanted = job.backend.interface
    # As in NCCL_SOCKET_IFNAME, "^" begins a list of interfaces to avoid, and "=" a list of exact names.
    if not wanted or job.cluster.nodes > 1 or wanted.startswith("^"):
        return job

    prefixes = tuple(wanted.lstrip("=").split(","))
    if any(name.startswith(prefixes) for _, name in socket.if_nameindex()):
        return job

    note(f"dropped backend.interface: this machine has no {wanted}, and one node needs none")
    return job.with_values(backend={"interface": None})


def _adopt_launcher_world_size(job: Job, rank_info: RankInfo, devices_flag: int | None) -> Job:
    """Set the job's nodes and devices to match the workers that the launcher has already started.

    Raises InputError if this would override `devices_flag`, the value of an explicit `--devices`.
    """
    world_size = rank_info.world_size
    if job.cluster.devices_per_node and job.world_size == world_size:
        return job

    if devices_flag is not None:
        raise InputError(
            f"--devices is {devices_flag}, but the launcher started {world_size} workers. Leave --devices out."
        )
    if job.cluster.devices_per_node:
        note(f"the launcher started {world_size} workers: using those in place of the job's {job.world_size}")

    per_node = rank_info.local_size
    if world_size % per_node:
        # The nodes have different numbers of workers, so each worker counts as a node.
        per_node = 1
    return job.with_values(cluster={"nodes": world_size // per_node, "devices_per_node": per_node, "min_nodes": None})


def _start_rehearsal(file: JobFile, options: LaunchOptions, rank_info: RankInfo | None) -> JobFile:
    """Return the job at toy size, and remove the site's network variables from `os.environ`."""
    if options.devices is None and rank_info is None:
        warn_if_real_layout_is_invalid(file.job)
    for name in list(os.environ):
        if is_network_variable(name):
            del os.environ[name]
    return toy_job(file)


def _adapt_device_count(file: JobFile, options: LaunchOptions, machine: Machine) -> Job:
    """Adapt the device count of a rehearsal or of the demo to this machine. Return any other job unchanged."""
    if options.rehearse:
        devices = machine.rank_info.world_size if machine.rank_info else options.devices
        return with_toy_devices(file.job, devices, machine.visible_device_count)
    if file.is_demo and machine.visible_device_count == 1 and options.devices is None:
        return file.job.with_values(cluster={"devices_per_node": 1})
    return file.job
