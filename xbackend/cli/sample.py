"""`xb sample`"""

import contextlib
import itertools
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from xbackend import open_backend
from xbackend.cli.options import Averaged, Base, Emulate, Platform, Run, Step, existing_folder, positive
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import look_problems, sample_shape
from xbackend.job.diffusion_tables import GenerationSettings
from xbackend.job.problems import validate
from xbackend.job.schema import Job
from xbackend.spec.diffusion import DiffusionRules

if TYPE_CHECKING:
    from xbackend.data.media.buckets import Clip

_TEXT, _MEDIA = "For text. ", "For images and videos. "
#: Below this, a draw gives the likeliest token anyway, and dividing by it can overflow.
_LEAST_TEMPERATURE = 1e-6


def sample(
    run: Run,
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

    for text in (prompt, negative_prompt or ""):
        # Python hands on the bytes of an argument that do not decode as lone surrogates.
        if any(unicodedata.category(character) == "Cs" for character in text):
            raise InputError(f"the prompt {text!a} has bytes that are not UTF-8. Set the terminal's encoding to UTF-8.")
    if temperature is not None and temperature < _LEAST_TEMPERATURE:
        temperature = 0.0
    checkpoint = find_checkpoint(run, step)
    rules = checkpoint.manifest.model.resolved().sizes.diffusion
    for_text = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    of_look = {"size": size, "frames": frames, "fps": fps, "steps": steps, "guidance_scale": guidance_scale}
    of_look["negative_prompt"] = negative_prompt
    for name, value in (for_text if rules else of_look | {"output": output, "image": image}).items():
        if value is not None:
            raise InputError(f"{_flag(name)} is not for a {'diffusion' if rules else 'language'} model. Leave it out.")
    if rules:
        job = validate(Job, checkpoint.manifest.job, lambda _: str(checkpoint.folder))
        look, first, path = _settle(job, rules, of_look | {"seed": seed}, image, output)
    # Closed after a refusal too: sampling takes no collective in which another rank could be waiting.
    with contextlib.closing(open_backend(platform, emulate=emulate)) as backend:
        from xbackend.checkpoint.sample import sample_media, sample_text
        from xbackend.checkpoint.weights import TrainedModel
        from xbackend.family import Sampling

        model = TrainedModel(checkpoint, checkpoint.precision, existing_folder(base), ema)
        if rules:
            sample_media(job, model, prompt, look, first, path, backend)
            print(f"Wrote {path}")
        else:
            request = Sampling(prompt, max_tokens or 100, temperature or 0.0, top_p or 1.0)
            print(sample_text(checkpoint, model, request, seed or 0, backend))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _settle(
    job: Job, rules: DiffusionRules, stated: dict[str, Any], image: Path | None, output: Path | None
) -> "tuple[GenerationSettings, Clip | None, Path]":
    from xbackend.data.media.plan import first_frame
    from xbackend.data.media.write import ending_for

    values = job.sample.model_dump(include=set(GenerationSettings.model_fields)) | {
        k: v for k, v in stated.items() if v is not None
    }
    look = validate(GenerationSettings, values, _flag)
    if problems := list(look_problems(look, rules, "--")):
        raise InputError("\n".join(problems))
    if rules.needs_image != (image is not None):
        raise InputError(
            "this model starts from an image. Name one with --image."
            if rules.needs_image
            else "this model does not start from an image. Leave --image out."
        )
    shape = sample_shape(look, job.data, rules)
    endings = [ending_for(shape.frames), *(".jpg", ".jpeg", ".webp") * (shape.frames == 1)]
    names = (Path(f"sample{f'-{number}' * (number > 1)}{endings[0]}") for number in itertools.count(1))
    path = output or next(name for name in names if not name.exists())
    if path.exists():
        raise InputError(f"{path} exists already. Name a new file.")
    if path.suffix.lower() not in endings:
        raise InputError(f"--output is {path}, but must end in {' or '.join(endings)}.")
    return look, first_frame("--image", image, shape, job.prepare.file_timeout_seconds) if image else None, path
