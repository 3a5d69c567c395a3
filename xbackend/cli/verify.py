"""`xb verify`: check that a job's layout, engine and platform train like the stock model in a single process."""

from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli.loading import JobSource
from xbackend.cli.options import (
    Devices,
    Emulate,
    JobArgument,
    JobNumber,
    Overrides,
    Platform,
    Rehearse,
    ScriptArguments,
    require_positive,
)


def verify(
    job: JobArgument = None,
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    platform: Platform = None,
    devices: Devices = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
    rehearse: Rehearse = False,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write this run's trace.")] = None,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="A recorded trace as the reference.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Updates. Default: 3.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Layers. Default: as many as fit.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, metavar="N", help="Samples per update. Default: few.")] = None,
    slack: Annotated[
        float, typer.Option(metavar="X", callback=require_positive, help="Multiplies the tolerances.")
    ] = 1.0,
) -> None:
    """Check that the job's layout, engine and platform train like the stock model in one process."""
    from xbackend.verify import run

    source = JobSource(
        job=job, arguments=arguments, number=number, overrides=overrides, devices=devices, platform=platform
    )
    launch = source.make_launch_options(emulate=emulate, rehearse=rehearse)
    file = source.load()
    options = run.Options(steps=steps, layers=layers, samples=samples, record=record, against=against, slack=slack)
    verdict = run.verify(file, launch, options)
    if verdict:
        print("\n".join(verdict.lines))
        raise typer.Exit(0 if verdict.passed else 1)
