"""`xb export`: write a checkpoint in the form that stock libraries load."""

import re
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli.options import BaseModelSource, Ema, RunArgument, Step, absolute_if_local
from xbackend.errors import InputError

_PRECISION_BY_DTYPE = {
    "fp32": "fp32",
    "bf16": "bf16",
    "fp16": "fp16",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
}
_BYTES_BY_UNIT = {"KB": 10**3, "MB": 10**6, "GB": 10**9}


def export(
    run: RunArgument,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write. It must be new or empty.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="fp32, bf16 or fp16. Default: the run's.",
            autocompletion=lambda: ["fp32", "bf16", "fp16"],
        ),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="For LoRA: the whole model, not the adapter.")] = False,
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="For an adapter: peft, or for diffusion diffusers (default) or comfyui.",
            autocompletion=lambda: ["peft", "diffusers", "comfyui"],
        ),
    ] = None,
    ema: Ema = False,
    bare: Annotated[bool, typer.Option("--bare", help="For diffusion: the transformer, without its pipeline.")] = False,
    step: Step = None,
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The maximum size of a weights file.")] = "2GB",
    base: BaseModelSource = None,
) -> None:
    """Write weights or an adapter that stock libraries load."""
    from xbackend.rundir.checkpoints import find_checkpoint

    if dtype is not None and dtype not in _PRECISION_BY_DTYPE:
        raise InputError(f"--dtype is {dtype}, but must be fp32, bf16 or fp16.")
    shard_bytes = _parse_size(shard_size)
    checkpoint = find_checkpoint(run, step)

    # This loads torch, so it comes after the checks that can refuse the command at once.
    from xbackend.checkpoint.export import ExportOptions, export

    options = ExportOptions(
        precision=_PRECISION_BY_DTYPE[dtype] if dtype else None,
        form=form,
        ema=ema,
        merge=merge,
        bare=bare,
        shard_bytes=shard_bytes,
        base=absolute_if_local(base),
    )
    written = export(checkpoint, folder, options)
    print(f"Exported {written} of update {checkpoint.manifest.step} to {folder}")


def _parse_size(text: str) -> int:
    """Return the bytes that a size such as "500MB" or "1.5 GB" stands for."""
    match = re.fullmatch(r"(?P<number>\d+(\.\d+)?) ?(?P<unit>[KMG]B)", text.upper())
    if not match:
        raise InputError(f"--shard-size is {text}, but must be a size like 500MB or 2GB.")
    return int(float(match["number"]) * _BYTES_BY_UNIT[match["unit"]])
