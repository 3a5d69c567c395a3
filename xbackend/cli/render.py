"""`xb render`"""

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
    load_job,
)
from xbackend.spec.registry import backend_spec

Launcher = Annotated[str | None, typer.Option(metavar="NAME", help="torchrun or msrun. Default: the platform's.")]


def render(
    job: JobArgument = None,
    arguments: Arguments = None,
    number: Number = None,
    platform: Platform = None,
    launcher: Launcher = None,
    devices: Devices = None,
    output: Output = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
    rehearse: Rehearse = False,
) -> None:
    """Print a self-contained launch script."""
    from xbackend.launch import render as launch

    spec = backend_spec(platform, emulate)
    file = load_job(job, overrides, devices, output, arguments, number)
    print(launch.render(file, spec, launcher, emulate, rehearse, devices, absolute(output)), end="")
