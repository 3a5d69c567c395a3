"""`xb train`"""

from typing import Annotated

import typer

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
    absolute,
    for_platform,
    load_job,
)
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

    spec, overrides = backend_spec(platform, emulate), for_platform(overrides, platform)
    launch.train(
        load_job(job, overrides, devices, output, arguments, number),
        spec,
        emulate,
        rehearse,
        devices,
        absolute(output),
        profile,
    )
