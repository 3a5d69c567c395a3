"""`xb train`: train a job, on this machine or as a launcher's worker."""

from typing import Annotated

import typer

from xbackend.cli.loading import JobSource
from xbackend.cli.options import (
    Devices,
    Emulate,
    JobArgument,
    JobNumber,
    Output,
    Overrides,
    Platform,
    Rehearse,
    ScriptArguments,
)


def train(
    job: JobArgument = None,
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    platform: Platform = None,
    devices: Devices = None,
    output: Output = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
    rehearse: Rehearse = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Trace up to three updates, and say where their time went.")
    ] = False,
) -> None:
    """Train: start workers on this machine, or join the launcher that started this one."""
    from xbackend.launch import train as launch

    source = JobSource(
        job=job,
        arguments=arguments,
        number=number,
        overrides=overrides,
        devices=devices,
        platform=platform,
        output=output,
    )
    options = source.make_launch_options(emulate=emulate, rehearse=rehearse)
    launch.train(source.load(), options, profile=profile)
