"""`xb train`: resolve the job, plan the run, and then run it.

Normally this process starts the workers and supervises them. If an external launcher such as torchrun started it, it is
one of the workers instead, and `machine.rank_info` holds its rank.
"""

import atexit
import contextlib
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace

from xbackend.errors import InputError, OutOfMemory, RunError
from xbackend.faults.heartbeat import clear_heartbeats
from xbackend.faults.outcome import Outcome, record_failure, report_outcome
from xbackend.job.file import JobFile
from xbackend.job.schema import Job
from xbackend.launch.fitting import find_target_hardware
from xbackend.launch.memory_advice import find_memory_warnings, find_out_of_memory_advice
from xbackend.launch.options import LaunchOptions
from xbackend.launch.resolve import ResolvedJob, resolve_job
from xbackend.launch.supervisor import supervise
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.folder_checks import warn_of_renamed_checkpoints
from xbackend.rundir.inherited import with_inherited_settings
from xbackend.rundir.lock import lock_run_folder
from xbackend.rundir.manifest import InheritedSettings
from xbackend.runplan import RunPlan, plan_run, plan_setup
from xbackend.spec.backend import BackendSpec

_WORKER = "xbackend.training.run:run_worker"
#: How long a launcher's worker may take to exit, once its run is over.
_EXIT_SECONDS = 120


def train(file: JobFile, options: LaunchOptions, *, profile: bool) -> None:
    """Train the job, resuming from its newest checkpoint if it has one.

    Returns when the run is complete. A run that is stopped early and saves a checkpoint calls `sys.exit` with a nonzero
    status instead. With `profile`, a few updates are traced.
    """
    started = time.time()

    inherited_settings = InheritedSettings()
    if not options.rehearse:
        # A job that resumes a run keeps that run's global batch, and the defaults that it began with.
        file, inherited_settings = with_inherited_settings(file)
    _require_compatible_launcher(file.job, options)

    resolved = resolve_job(file, options, worker=_WORKER)
    machine = resolved.machine
    file = resolved.file
    if options.rehearse:
        file = _with_rehearsal_folder(resolved, options.output)
    if machine.is_first_rank and not options.is_toy:
        _warn_if_memory_is_short(resolved, options.platform)

    setup = plan_setup(
        file,
        resolved.model,
        options.platform.name,
        options.emulate,
        no_zeros=options.rehearse,
        inherited_settings=inherited_settings,
    )
    deadline = None
    if file.job.train.max_minutes:
        deadline = started + 60 * file.job.train.max_minutes

    folder = RunFolder(file.path(file.output))
    with contextlib.ExitStack() as stack:
        if machine.is_first_rank:
            stack.enter_context(lock_run_folder(folder))

        plan = plan_run(setup, rehearsal=options.rehearse, profile=profile, deadline=deadline)
        if machine.is_first_rank and file.job.checkpoint.resume:
            warn_of_renamed_checkpoints(folder, after_step=plan.start.step)

        outcome = _run_plan(plan, resolved, options.platform)
        if outcome.stopped_by and not options.rehearse:
            outcome = _with_resume_advice(outcome, file.job)

        status = report_outcome(folder, outcome, machine.rank_info)
        if status:
            sys.exit(status)


def _require_compatible_launcher(job: Job, options: LaunchOptions) -> None:
    """Raise InputError for a multi-node job without a launcher, or for a job that a torchrun restart would reset."""
    if job.cluster.nodes > 1 and not options.rehearse and launcher_rank_info() is None:
        raise InputError(
            f"cluster.nodes is {job.cluster.nodes}, but `xb train` starts workers on this machine only. "
            "Run the script from `xb render` on every node, or use --set cluster.nodes=1."
        )

    torchrun_restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if torchrun_restarts and not job.checkpoint.resume:
        raise InputError("each torchrun restart would start over, since checkpoint.resume is false. Leave it out.")


def _with_rehearsal_folder(resolved: ResolvedJob, output: str | None) -> JobFile:
    """Return a rehearsal's job with its output and its cache in `output`, or else in a new temporary folder."""
    if not output:
        rank_info = resolved.machine.rank_info
        if rank_info and rank_info.world_size > 1:
            raise InputError("workers that a launcher started must share a folder to rehearse in. Give --output.")
        output = tempfile.mkdtemp(prefix="xb-rehearsal-")

    job = resolved.file.job.with_values(output={"dir": output}, data={"cache": f"{output}/cache"})
    return replace(resolved.file, job=job)


def _warn_if_memory_is_short(resolved: ResolvedJob, platform: BackendSpec) -> None:
    """Have the planner estimate the job's memory, in a worker, so that this process loads no torch."""
    hardware = find_target_hardware(resolved.file, platform)
    for text in find_memory_warnings(resolved.file.job, resolved.model, hardware, resolved.machine.run_on_one_rank):
        note(text)


def _run_plan(plan: RunPlan, resolved: ResolvedJob, platform: BackendSpec) -> Outcome:
    """Supervise the workers, or run as one of them under a launcher.

    A failure is recorded in the run's folder and raised again. An out-of-memory error gets the planner's advice added.
    """
    machine = resolved.machine
    try:
        if machine.rank_info is None:
            return supervise(machine, plan)

        # After a failure, a collective library can hang at exit while it waits for other ranks, and SIGTERM does not
        # end it. SIGALRM does.
        atexit.register(signal.alarm, _EXIT_SECONDS)
        if machine.rank_info.rank == 0:
            clear_heartbeats(plan.folder.ranks)
        outcome: Outcome = machine.run(machine.rank_info.world_size, plan)
    except OutOfMemory as error:
        advice = find_out_of_memory_advice(resolved.file, plan.setup.model, platform, machine.run_on_one_rank)
        raise record_failure(plan.folder, OutOfMemory("\n".join([str(error), *advice]))) from None
    except (InputError, RunError) as error:
        raise record_failure(plan.folder, error) from None
    return outcome


def _with_resume_advice(outcome: Outcome, user_job: Job) -> Outcome:
    """Add to the summary of a stopped run how to resume it.

    `user_job` is the job as the user gave it. The workers' copy may differ, since a restart turns resuming on.
    """
    if user_job.checkpoint.resume:
        advice = "Run the same command to go on."
    else:
        advice = "Run it without checkpoint.resume=false to go on."
    return replace(outcome, summary=f"{outcome.summary} {advice}")
