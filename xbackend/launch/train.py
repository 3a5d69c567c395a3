"""`xb train`: check the machine, settle the job, then start workers or become one."""

import contextlib
import functools
import tempfile
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model
from xbackend.launch.fitting import MISGIVINGS, fit_warnings, hardware_for, with_chosen_layout
from xbackend.launch.machine import prepare_machine
from xbackend.launch.plan import plan_run, plan_setup
from xbackend.launch.ranks import launcher_placement
from xbackend.messages import note
from xbackend.spec.backend import BackendSpec
from xbackend.training.folder import RunFolder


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
    file = with_chosen_layout(file, spec, is_toy=rehearse or emulate)
    if file.job.cluster.nodes > 1 and not rehearse and launcher_placement() is None:
        raise InputError(
            f"cluster.nodes is {file.job.cluster.nodes}, but `xb train` starts workers on this machine only. "
            "Run the script from `xb render` on every node, or use --set cluster.nodes=1."
        )
    file, machine = prepare_machine(file, spec, "xbackend.training.run:run_worker", emulate, rehearse, devices)
    if rehearse:
        if machine.placement and machine.placement.world_size > 1 and not output:
            raise InputError("workers that a launcher started must share a folder to rehearse in. Give --output.")
        folder = output or tempfile.mkdtemp(prefix="xb-rehearsal-")
        file = replace(file, job=file.job.with_values(output={"dir": folder}, data={"cache": f"{folder}/cache"}))
    model = resolve_model(file)
    file = replace(file, job=settle_layout(file.job, model.sizes, machine.available))
    is_first = machine.placement is None or machine.placement.rank == 0
    if is_first and not (rehearse or emulate):
        estimate = functools.partial(replace(machine, worker=MISGIVINGS).run, 1)
        for text in fit_warnings(file.job, model, hardware_for(file, spec), estimate):
            note(text)
    setup = plan_setup(file, model, spec.name, emulate, no_zeros=rehearse)
    with RunFolder(file.path(file.output)).claimed() if is_first else contextlib.nullcontext():
        plan = replace(plan_run(setup, rehearse), profile=profile)
        if plan.start.step < plan.steps:
            machine.run(file.job.world_size, plan)
        elif plan.resume and is_first:
            print(
                f"Nothing to train: {plan.resume.folder} has {plan.start.step} updates already. Raise train.steps or "
                f"train.epochs to go on{', or use --set checkpoint.resume=false to start again' * plan.in_place}."
            )
