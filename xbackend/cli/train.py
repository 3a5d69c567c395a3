"""`xb train`: train a job, on this machine or as a launcher's worker."""

from typing import Annotated

import typer

from xbackend.cli.loading import JobSource
from xbackend.cli.options import (
    Arguments,
    Devices,
    Emulate,
    JobArgument,
    Number,
    Output,
    Overrides,
    Platform,
    Rehearse,
    absolute_output,
)
from xbackend.launch.options import LaunchOptions
from xbackend.spec.registry import backend_spec


def train(
    job: JobArgument = None,
    arguments: Arguments = None,
    number: Number = None,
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

    options = LaunchOptions(
        platform=backend_spec(platform, emulate),
        emulate=emulate,
        rehearse=rehearse,
        devices=devices,
        output=absolute_output(output),
    )
    source = JobSource(
        job=job,
        arguments=arguments,
        number=number,
        overrides=overrides,
        devices=devices,
        platform=platform,
        output=output,
    )
    launch.train(source.load(), options, profile=profile)
