"""`xb plan`"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.cli.options import (
    Arguments,
    Devices,
    JobArgument,
    Json,
    Number,
    Overrides,
    Platform,
    for_platform,
    load_job,
)
from xbackend.errors import InputError
from xbackend.job.checks import require_settled
from xbackend.messages import note
from xbackend.spec.registry import backend_spec

Named = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Such as h100-80gb, or a file. Default: the job's, or this machine.",
        autocompletion=completion.hardware_names,
    ),
]
All = Annotated[bool, typer.Option("--all", help="Every valid layout, also those that do not fit.")]
Calibrate = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Plan nothing: measure this machine, into a file for --hardware.")
]


def plan(
    job: JobArgument = None,
    arguments: Arguments = None,
    number: Number = None,
    hardware: Named = None,
    platform: Platform = None,
    devices: Devices = None,
    overrides: Overrides = None,
    everything: All = False,
    as_json: Json = False,
    calibrate: Calibrate = None,
) -> None:
    """Rank the job's layouts by estimated time and memory. It needs no accelerator, data or weights."""
    from xbackend.hardware.table import hardware_table, named_hardware
    from xbackend.launch.fitting import hardware_for, model_to_plan
    from xbackend.rundir.carried import with_carried_settings

    spec = backend_spec(platform)
    if calibrate:
        from xbackend.launch.calibrate import write_calibration

        write_calibration(calibrate, spec, devices)
        return
    file = load_job(job, for_platform(overrides, platform), devices, None, arguments, number)
    file, _ = with_carried_settings(file)
    row = named_hardware(hardware) if hardware else hardware_for(file, spec if platform else None)
    if (row := row or hardware_for(replace(file, job=file.job.with_values(cluster={"hardware": None})), spec)) is None:
        known = ", ".join(name for name, other in hardware_table().items() if other.platform == spec.name)
        raise InputError(f"this machine has no device of {spec.name} that is known. Give --hardware: {known}.")
    if platform and row.platform != spec.name:
        raise InputError(f"{row.name} is a device of {row.platform}, but --platform is {platform}. Leave one out.")
    require_settled(file.job, only="model.family")
    model = model_to_plan(file)

    from xbackend.planner import planning, report

    found = planning.plan(file, model, row)
    ranking, tokens, remedies = found.ranking, found.estimator.tokens, found.remedies()
    shown, warnings = report.shown(ranking, everything), list(report.warnings(found.file.job, found.estimator))
    assumptions = list(report.assumptions(found.file.job, model.sizes, found.estimator))
    for text in warnings:
        note(text)
    if as_json:
        candidates = [report.as_json(estimate, ranking, tokens) for estimate in shown]
        others = {"hardware": row.name, "assumptions": assumptions, "warnings": warnings, "would_fit": remedies}
        print(json.dumps({"candidates": candidates, **others}, indent=2))
    else:
        lines = [*assumptions, "", *report.as_text(ranking, shown, tokens)]
        lines += ["", "Nothing fits. What would:", *(f"- {text}" for text in remedies)] if remedies else []
        print("\n".join([*lines, "", "These are estimates. docs/planning.md has their measured errors."]))
