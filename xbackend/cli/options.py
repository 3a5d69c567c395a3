"""The arguments and options that commands share."""

import math
import os
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.errors import InputError
from xbackend.job.file import JobFile, open_job
from xbackend.messages import note
from xbackend.spec.registry import PADDLE

MESH = "parallel.engine=mesh"
JobArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[JOB]", help="A job file, or what `xb import` reads. Default: ./xb.toml, or else the demo."
    ),
]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="A script's own arguments.")]
Number = Annotated[int | None, typer.Option("--job", min=1, metavar="N", help="Which of a script's jobs, from 1.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Platform = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="cuda, ascend, cpu, paddle or a plug-in's. Default: detected.",
        autocompletion=completion.platforms,
    ),
]
Devices = Annotated[int | None, typer.Option(min=1, metavar="N", help="Devices per node.")]
Output = Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/NAME beside the job.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key of the job, like parallel.tp=2. Repeatable.",
        autocompletion=completion.assignments,
    ),
]
Emulate = Annotated[bool, typer.Option("--emulate", help="Run the platform's backend on the CPU, over gloo.")]
Rehearse = Annotated[bool, typer.Option("--rehearse", help="Run three updates at toy size, with no downloads.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="The checkpoint of this update. Default: the newest.")]
Base = Annotated[str | None, typer.Option(metavar="SOURCE", help="Where the run's model.source is, if it moved.")]
Averaged = Annotated[bool, typer.Option("--ema", help="The moving average of the weights, in place of the live ones.")]


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number above 0.")
    return value


def existing_folder(source: str | None) -> str | None:
    """A folder's absolute path, or else what may be a hub name."""
    return os.path.abspath(source) if source and os.path.exists(source) else source


def absolute(output: str | None) -> str | None:
    """A path on the command line starts at the working folder, where one in the job starts at its file."""
    if output == "":
        raise InputError("--output is empty. Name a folder, or leave it out.")
    return output and os.path.abspath(os.path.expanduser(output))


def for_platform(overrides: list[str] | None, platform: str | None) -> list[str]:
    return [MESH] * (platform == PADDLE) + (overrides or [])


def is_imported(job: str | None) -> bool:
    if job is None or not os.path.isfile(job):
        return False
    from xbackend.dialects.importer import is_foreign

    return is_foreign(Path(job))


def load_job(
    job: str | None,
    overrides: list[str] | None,
    devices: int | None = None,
    output: str | None = None,
    arguments: list[str] | None = None,
    number: int | None = None,
) -> JobFile:
    stated = {"cluster.devices_per_node": devices, "output.dir": absolute(output)}
    options = {key: value for key, value in stated.items() if value is not None}
    if not is_imported(job):
        if arguments or (number or 1) > 1:
            raise InputError("a job file holds one job, and takes no arguments. Use --set KEY=VALUE.")
        return open_job(job, overrides or (), options)
    from xbackend.dialects import opening

    imported = opening.import_with(Path(str(job)), arguments or (), overrides or (), devices)
    draft, *others = opening.chosen(imported, number)
    if others:
        note(f"{job} has {1 + len(others)} jobs: taking the first. Choose another with --job N")
    for finding in (*imported.findings, *draft.findings):
        if finding.severity != "note":
            note(f"{finding.place}: {finding.message}")
    return opening.job_file(draft, overrides or (), options)
