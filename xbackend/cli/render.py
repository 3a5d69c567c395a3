"""`xb render`"""

from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.cli.options import (
    MESH,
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
from xbackend.messages import note
from xbackend.spec.registry import PADDLE, backend_spec

Launcher = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="torchrun, torchrun-elastic, msrun, paddle, deepspeed, accelerate, slurm or kubernetes. "
        "Default: the platform's.",
        autocompletion=completion.launchers,
    ),
]


def render(
    job: JobArgument = None,
    arguments: Arguments = None,
    number: Number = None,
    platform: Platform = None,
    launcher: Launcher = None,
    templates: Annotated[Path | None, typer.Option(metavar="DIR", help="Your own templates, over ours.")] = None,
    devices: Devices = None,
    output: Output = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
    rehearse: Rehearse = False,
) -> None:
    """Print a self-contained launch script."""
    from xbackend.launch import render as launch

    spec = backend_spec(platform, emulate)
    file = load_job(job, for_platform(overrides, platform), devices, output, arguments, number)
    if platform == PADDLE:
        launcher = launcher or PADDLE
        note(f"rendering for this machine's {spec.name}. For another: --platform NAME --launcher paddle --set {MESH}")
    options = launch.Options(launcher, templates, emulate, rehearse, devices, absolute(output))
    print(launch.render(file, spec, options), end="")
