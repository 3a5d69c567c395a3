"""`xb sample`: generate text, an image or a video from a checkpoint."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xbackend import open_backend
from xbackend.cli.options import (
    BaseModelSource,
    Ema,
    Emulate,
    MaxTokens,
    Platform,
    RunArgument,
    Seed,
    Step,
    System,
    Temperature,
    TopP,
    absolute_if_local,
    require_valid_encoding,
)
from xbackend.errors import InputError

if TYPE_CHECKING:
    from xbackend.job.task_spec import TaskSpec

_FOR_MEDIA = "For images and videos. "


def sample(
    run: RunArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue, to answer or to depict.")],
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"{_FOR_MEDIA}Default: sample.mp4 or sample.png.")
    ] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="The first frame, for image-to-video.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help=f"{_FOR_MEDIA}Default: the run's.")] = None,
    frames: Annotated[int | None, typer.Option(metavar="N", help="For videos. Default: the run's.")] = None,
    fps: Annotated[float | None, typer.Option(metavar="X", help="For videos. Default: the run's.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help=f"{_FOR_MEDIA}Denoising steps.")] = None,
    guidance_scale: Annotated[
        float | None, typer.Option(metavar="X", help=f"{_FOR_MEDIA}1 turns guidance off.")
    ] = None,
    negative_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help=f"{_FOR_MEDIA}What to guide away from.")
    ] = None,
    seed: Seed = None,
    step: Step = None,
    ema: Ema = False,
    platform: Platform = None,
    emulate: Emulate = False,
    base: BaseModelSource = None,
) -> None:
    """Generate text, an image or a video from a run."""
    from xbackend.rundir.checkpoints import find_checkpoint

    require_valid_encoding(prompt)
    require_valid_encoding(system or "")
    require_valid_encoding(negative_prompt or "")
    checkpoint = find_checkpoint(run, step)
    model = checkpoint.manifest.resolved_model(absolute_if_local(base))

    all_options = {
        "system": system,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "size": size,
        "frames": frames,
        "fps": fps,
        "steps": steps,
        "guidance_scale": guidance_scale,
        "negative_prompt": negative_prompt,
        "output": output,
        "image": image,
    }
    options = {name: value for name, value in all_options.items() if value is not None}
    _require_supported_options(options, model.task)

    # Closing the backend is safe after an error too, since sampling runs no collective that another rank could be in.
    with contextlib.closing(open_backend(platform, emulate=emulate)) as backend:
        # These import torch, so they must come after `open_backend` has set the platform's environment variables.
        from xbackend.checkpoint.weights import TrainedModel
        from xbackend.task import SampleRequest, load_task

        request = SampleRequest(checkpoint=checkpoint, prompt=prompt, seed=seed, options=options)
        load_model = functools.partial(TrainedModel, checkpoint, checkpoint.precision, absolute_if_local(base), ema)
        print(load_task(model).sample(request, load_model, backend))


def _require_supported_options(option_names: Iterable[str], task: "TaskSpec") -> None:
    """Raise InputError for an option that the task's sampling does not take, such as `--frames` for text."""
    for name in option_names:
        if name == "system" and name not in task.sample_options:
            raise InputError(f"--system is for a chat model, but the run's task is {task.name}. Leave it out.")
        if name not in task.sample_options:
            raise InputError(f"--{name.replace('_', '-')} is not for a {task.model_kind} model. Leave it out.")
