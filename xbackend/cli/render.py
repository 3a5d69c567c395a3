"""`xb render`: print a job as a launch script."""

from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.cli.loading import PADDLE_ENGINE, JobSource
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
from xbackend.messages import note
from xbackend.spec.registry import PADDLE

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
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    platform: Platform = None,
    launcher: Launcher = None,
    templates: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Templates that replace the built-in ones.")
    ] = None,
    devices: Devices = None,
    output: Output = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
    rehearse: Rehearse = False,
) -> None:
    """Print a self-contained launch script."""
    from xbackend.launch import render as launch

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
    file = source.load()
    if platform == PADDLE:
        launcher = launcher or PADDLE
        note(
            f"rendering for this machine's {options.platform.name}. "
            f"For another: --platform NAME --launcher paddle --set {PADDLE_ENGINE}"
        )
    print(launch.render(file, options, launcher=launcher, own_templates=templates), end="")
