"""The arguments and options that commands share."""

import math
import os
import unicodedata
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.errors import InputError

JobArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[JOB]", help="A job file, or what `xb import` reads. Default: ./xb.toml, or else the demo."
    ),
]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="A script's own arguments.")
]
JobNumber = Annotated[int | None, typer.Option("--job", min=1, metavar="N", help="Which of a script's jobs, from 1.")]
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
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="The checkpoint of this update. Default: the newest.")]
BaseModelSource = Annotated[
    str | None, typer.Option(metavar="SOURCE", help="Where the run's model.source is, if it moved.")
]
Ema = Annotated[bool, typer.Option("--ema", help="The moving average of the weights, in place of the live ones.")]


def require_positive(value: float | None) -> float | None:
    """A typer callback that refuses zero, a negative number, infinity and NaN."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number above 0.")
    return value


System = Annotated[str | None, typer.Option(metavar="TEXT", help="For a chat model. The system prompt.")]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="For text. Default: 1024 for a chat model, or else 100.")
]
Temperature = Annotated[
    float | None, typer.Option(min=0, metavar="X", help="For text. Default: 0, the likeliest token.")
]
TopP = Annotated[
    float | None,
    typer.Option(
        max=1, callback=require_positive, metavar="X", help="For text. Draw from this much of the probability."
    ),
]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63, metavar="N", help="The random seed. Default: 0.")]


def require_valid_encoding(text: str) -> None:
    """Raise InputError if a command-line argument had bytes that are not valid in the locale's encoding.

    Python represents such bytes as lone surrogates (Unicode category "Cs"), which tokenizers reject.
    """
    if any(unicodedata.category(character) == "Cs" for character in text):
        raise InputError(f"the prompt {text!a} has bytes that are not UTF-8. Set the terminal's encoding to UTF-8.")


def absolute_if_local(source: str | None) -> str | None:
    """Return the absolute path of a model's folder. Anything that does not exist may be a hub name, and is kept."""
    if source and os.path.exists(source):
        return os.path.abspath(source)
    return source


def resolve_output(output: str | None) -> str | None:
    """Return `--output` as an absolute path.

    A relative `--output` starts at the working directory, whereas a relative path in a job starts at the job file.
    """
    if output is None:
        return None
    if output == "":
        raise InputError("--output is empty. Name a folder, or leave it out.")
    return os.path.abspath(os.path.expanduser(output))
