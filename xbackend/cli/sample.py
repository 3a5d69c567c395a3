"""`xb sample`: generate text, an image or a video from a checkpoint."""

import contextlib
import functools
import unicodedata
from pathlib import Path
from typing import Annotated

import typer

from xbackend import open_backend
from xbackend.cli.options import Averaged, Base, Emulate, Platform, RunArgument, Step, absolute_if_local, positive
from xbackend.errors import InputError

_TEXT = "For text. "
_MEDIA = "For images and videos. "


def sample(
    run: RunArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to go on from, or to show.")],
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help=f"{_TEXT}Default: 100.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="X", help=f"{_TEXT}Default: 0, the likeliest token.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(max=1, callback=positive, metavar="X", help=f"{_TEXT}Draw from this much of the probability."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"{_MEDIA}Default: sample.mp4 or sample.png.")
    ] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="The first frame, for image-to-video.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help=f"{_MEDIA}Default: the run's.")] = None,
    frames: Annotated[int | None, typer.Option(metavar="N", help="For videos. Default: the run's.")] = None,
    fps: Annotated[float | None, typer.Option(metavar="X", help="For videos. Default: the run's.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help=f"{_MEDIA}Denoising steps.")] = None,
    guidance_scale: Annotated[float | None, typer.Option(metavar="X", help=f"{_MEDIA}1 turns guidance off.")] = None,
    negative_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help=f"{_MEDIA}What to guide away from.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, metavar="N", help="For the draws. Default: 0.")] = None,
    step: Step = None,
    ema: Averaged = False,
    platform: Platform = None,
    emulate: Emulate = False,
    base: Base = None,
) -> None:
    """Generate text, an image or a video from a run."""
    from xbackend.rundir.checkpoints import find_checkpoint

    _require_decoded(prompt)
    _require_decoded(negative_prompt or "")
    checkpoint = find_checkpoint(run, step)
    model = checkpoint.manifest.resolved_model(absolute_if_local(base))

    all_options = {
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
    for name in options:
        if name not in model.task.sample_options:
            raise InputError(f"--{name.replace('_', '-')} is not for a {model.task.model_kind} model. Leave it out.")

    # The backend is closed after a refusal too: sampling takes no collective in which another rank could be waiting.
    with contextlib.closing(open_backend(platform, emulate=emulate)) as backend:
        # These load torch, which must find the platform's variables set.
        from xbackend.checkpoint.weights import TrainedModel
        from xbackend.task import SampleRequest, load_task

        request = SampleRequest(checkpoint=checkpoint, prompt=prompt, seed=seed, options=options)
        load_model = functools.partial(TrainedModel, checkpoint, checkpoint.precision, absolute_if_local(base), ema)
        print(load_task(model).sample(request, load_model, backend))


def _require_decoded(text: str) -> None:
    """Raise InputError if a command-line argument had bytes that are not valid in the locale's encoding.

    Python represents such bytes as lone surrogates (Unicode category "Cs"), which tokenizers reject.
    """
    if any(unicodedata.category(character) == "Cs" for character in text):
        raise InputError(f"the prompt {text!a} has bytes that are not UTF-8. Set the terminal's encoding to UTF-8.")
