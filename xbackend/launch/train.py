"""`xb train`: check the machine, settle the job, then start workers or become one."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace

from xbackend.errors import InputError, OutOfMemory, RunError
from xbackend.faults.heartbeat import clear_heartbeats
from xbackend.faults.outcome import Outcome, conclude, verdict
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model
from xbackend.launch.fitting import ADVICE, MISGIVINGS, fit_warnings, hardware_for, memory_advice, with_chosen_layout
from xbackend.launch.machine import Machine, prepare_machine
from xbackend.launch.supervisor import supervise
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.rundir.carried import with_carried_settings
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.manifest import Carried
from xbackend.runplan import RunPlan, plan_run, plan_setup
from xbackend.spec.backend import BackendSpec

_EXIT_SECONDS = 120


def train(
    file: JobFile,
    spec: BackendSpec,
    emulate: bool,
    rehearse: bool,
    devices: int | None,
    output: str | None,
    profile: bool,
) -> None:
    """`devices` and `output` are the options as typed, which a rehearsal obeys where it ignores the job's keys."""
    started = time.time()
    carried = Carried()
    if not rehearse:
        file, carried = with_carried_settings(file)
    file = with_chosen_layout(file, spec, is_toy=rehearse or emulate)
    if file.job.cluster.nodes > 1 and not rehearse and launcher_rank_info() is None:
        raise InputError(
            f"cluster.nodes is {file.job.cluster.nodes}, but `xb train` starts workers on this machine only. "
            "Run the script from `xb render` on every node, or use --set cluster.nodes=1."
        )
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not file.job.checkpoint.resume:
        raise InputError("torchrun would begin again at each restart, since checkpoint.resume is false. Leave it out.")
    file, machine = prepare_machine(file, spec, "xbackend.training.run:run_worker", emulate, rehearse, devices)
    if rehearse:
        if machine.rank_info and machine.rank_info.world_size > 1 and not output:
            raise InputError("workers that a launcher started must share a folder to rehearse in. Give --output.")
        output = output or tempfile.mkdtemp(prefix="xb-rehearsal-")
        file = replace(file, job=file.job.with_values(output={"dir": output}, data={"cache": f"{output}/cache"}))
    model = resolve_model(file)
    file = replace(file, job=settle_layout(file.job, model.sizes, machine.available))
    is_first = machine.rank_info is None or machine.rank_info.rank == 0
    if is_first and not (rehearse or emulate):
        estimate = functools.partial(replace(machine, worker=MISGIVINGS).run, 1)
        for text in fit_warnings(file.job, model, hardware_for(file, spec), estimate):
            note(text)
    setup = replace(plan_setup(file, model, spec.name, emulate, no_zeros=rehearse), carried=carried)
    folder, minutes = RunFolder(file.path(file.output)), file.job.train.max_minutes
    with folder.claimed() if is_first else contextlib.nullcontext():
        plan = replace(plan_run(setup, rehearse), profile=profile, deadline=minutes and started + 60 * minutes)
        if is_first and file.job.checkpoint.resume:
            folder.note_renamed_checkpoints(after_step=plan.start.step)
        ending = _run(machine, plan, file, spec)
        if ending.stopped_by and not rehearse:
            # By the job as it was typed: after a restart, the workers' own job resumes.
            again = "the same command" if file.job.checkpoint.resume else "it without checkpoint.resume=false"
            ending = replace(ending, summary=f"{ending.summary} Run {again} to go on.")
        status = conclude(folder, ending, machine.rank_info)
        if status:
            sys.exit(status)


def _run(machine: Machine, plan: RunPlan, file: JobFile, spec: BackendSpec) -> Outcome:
    try:
        if machine.rank_info is None:
            return supervise(machine, plan)
        # After a failure, the exit of a collective library may wait for the others, and SIGTERM would not end it.
        atexit.register(signal.alarm, _EXIT_SECONDS)
        if machine.rank_info.rank == 0:
            clear_heartbeats(plan.folder.ranks)
        ending: Outcome = machine.run(file.job.world_size, plan)
    except OutOfMemory as error:
        advice = memory_advice(file, plan.setup.model, spec, functools.partial(replace(machine, worker=ADVICE).run, 1))
        raise verdict(plan.folder, OutOfMemory("\n".join([str(error), *advice]))) from None
    except (InputError, RunError) as error:
        raise verdict(plan.folder, error) from None
    return ending
