"""`xb plan`: rank a job's layouts by estimated time and memory."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xbackend.cli import completion
from xbackend.cli.loading import JobSource
from xbackend.cli.options import (
    Devices,
    JobArgument,
    JobNumber,
    Json,
    Overrides,
    Platform,
    ScriptArguments,
)
from xbackend.errors import InputError
from xbackend.job.checks import require_no_unsettled_keys
from xbackend.job.file import JobFile
from xbackend.messages import note
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import backend_spec

if TYPE_CHECKING:
    from xbackend.hardware.table import Hardware
    from xbackend.planner.planning import Plan

HardwareOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Such as h100-80gb, or a file. Default: the job's, or this machine.",
        autocompletion=completion.hardware_names,
    ),
]
AllLayouts = Annotated[bool, typer.Option("--all", help="Every valid layout, also those that do not fit.")]
Calibrate = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Only measure this machine, and write a file for --hardware.")
]


def plan(
    job: JobArgument = None,
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    hardware: HardwareOption = None,
    platform: Platform = None,
    devices: Devices = None,
    overrides: Overrides = None,
    everything: AllLayouts = False,
    as_json: Json = False,
    calibrate: Calibrate = None,
) -> None:
    """Rank the job's layouts by estimated time and memory. It needs no accelerator, data or weights."""
    spec = backend_spec(platform)
    if calibrate:
        from xbackend.launch.calibrate import write_calibration

        write_calibration(calibrate, spec, devices)
        return

    from xbackend.launch.fitting import resolve_model_for_planning
    from xbackend.rundir.inherited import with_inherited_settings

    source = JobSource(
        job=job, arguments=arguments, number=number, overrides=overrides, devices=devices, platform=platform
    )
    file = source.load()
    file, _ = with_inherited_settings(file)
    device = _choose_hardware(file, spec, named=hardware, has_platform_option=platform is not None)
    require_no_unsettled_keys(file.job, only="model.family")
    model = resolve_model_for_planning(file)

    # The planner loads torch, so it comes after the checks that can refuse the command at once.
    from xbackend.planner.planning import plan as plan_layouts

    layout_plan = plan_layouts(file, model, device, everything=everything)
    _print_plan(layout_plan, device, everything=everything, as_json=as_json)


def _choose_hardware(file: JobFile, spec: BackendSpec, *, named: str | None, has_platform_option: bool) -> "Hardware":
    """Return the device that `--hardware` names, or else the job's `cluster.hardware`, or else this machine's."""
    from xbackend.hardware.table import find_hardware_by_name, load_hardware_table
    from xbackend.launch.fitting import find_target_hardware

    if named:
        device: Hardware | None = find_hardware_by_name(named)
    else:
        device = find_target_hardware(file, spec if has_platform_option else None)
    if device is None:
        # Fall back to this machine's device, by ignoring the job's `cluster.hardware`.
        without_hardware = replace(file, job=file.job.with_values(cluster={"hardware": None}))
        device = find_target_hardware(without_hardware, spec)

    if device is None:
        known = [name for name, other in load_hardware_table().items() if other.platform == spec.name]
        raise InputError(
            f"this machine has no device of {spec.name} that is known. Give --hardware: {', '.join(known)}."
        )
    if has_platform_option and device.platform != spec.name:
        raise InputError(
            f"{device.name} is a device of {device.platform}, but --platform is {spec.name}. Leave one out."
        )
    return device


def _print_plan(layout_plan: "Plan", device: "Hardware", *, everything: bool, as_json: bool) -> None:
    """Print the planner's assumptions and its best layouts. If no layout fits, also print changes that would help."""
    from xbackend.planner import report

    job = layout_plan.file.job
    tokens = layout_plan.estimator.tokens_per_sample
    remedies = layout_plan.remedies()
    shown = report.select_layouts_to_show(layout_plan.ranking, everything)
    assumptions = list(report.describe_assumptions(job, layout_plan.model.sizes, layout_plan.estimator))
    warnings = list(report.list_plan_warnings(job, layout_plan.estimator))
    for text in warnings:
        note(text)

    if as_json:
        result = {
            "candidates": [report.format_layout_json(estimate, layout_plan.ranking, tokens) for estimate in shown],
            "hardware": device.name,
            "assumptions": assumptions,
            "warnings": warnings,
            "would_fit": remedies,
        }
        print(json.dumps(result, indent=2))
        return

    lines = [*assumptions, "", *report.format_ranking_text(layout_plan.ranking, shown, tokens)]
    if remedies:
        lines += ["", "Nothing fits. What would:"]
        lines += [f"- {remedy}" for remedy in remedies]
    lines += ["", "These are estimates. docs/planning.md has their measured errors."]
    print("\n".join(lines))
