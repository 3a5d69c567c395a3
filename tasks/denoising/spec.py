"""Describes the denoising task to commands that run before torch is imported, such as `xb check`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import JsonValue

from xbackend.job.diffusion_shapes import frame_choices, shape_choices, size_choices
from xbackend.job.schema import Job
from xbackend.job.task_spec import TaskSpec
from xbackend.spec.diffusion import DiffusionRules, DiffusionSpec, Shape
from xbackend.spec.family import FamilySpec, ModelSizes

from .checks import find_job_problems, find_job_warnings
from .rehearsal import with_toy_media

#: The text tokens in a model's sequence are at most this many times its default caption length.
_MAX_TEXT_TOKENS_FACTOR = 3


def get_diffusion_rules(sizes: ModelSizes) -> DiffusionRules:
    """Return the shapes that the model allows. This task trains only models that have such rules."""
    assert sizes.diffusion is not None
    return sizes.diffusion


def find_largest_bucket(job: Job, rules: DiffusionRules) -> Shape:
    """Return the job's bucket with the most pixels over all its frames."""
    return max(shape_choices(job.data, rules), key=math.prod)


class DenoisingSpec(TaskSpec):
    """Frozen encoders turn pictures and captions into latents and embeddings, and the transformer learns to denoise."""

    name = "denoising"
    data_reader = "xbackend.tasks.denoising.reader:MediaReader"
    runtime = "xbackend.tasks.denoising.task:DenoisingTask"
    model_kind = "diffusion"
    allows_sequence_parallel = False
    sample_options = ("size", "frames", "fps", "steps", "guidance_scale", "negative_prompt", "output", "image")

    def can_train(self, family: FamilySpec) -> bool:
        return isinstance(family, DiffusionSpec)

    def problems(self, job: Job, sizes: ModelSizes) -> Iterable[str]:
        return find_job_problems(job, get_diffusion_rules(sizes))

    def warnings(self, job: Job, sizes: ModelSizes) -> Iterable[str]:
        return find_job_warnings(job, get_diffusion_rules(sizes))

    def with_toy_data(self, job: Job, toy_sizes: ModelSizes) -> Job:
        return with_toy_media(job, get_diffusion_rules(toy_sizes))

    def max_sample_tokens(self, job: Job, sizes: ModelSizes) -> int:
        """Return an upper bound on one sample's sequence length, counting both picture and text tokens."""
        rules = get_diffusion_rules(sizes)
        frames = max(frame_choices(job.data, rules))
        picture_tokens = 0
        for group in size_choices(job.data, rules):
            for width, height in group:
                picture_tokens = max(picture_tokens, rules.tokens(Shape(frames, height, width)))
        return picture_tokens + _MAX_TEXT_TOKENS_FACTOR * rules.caption_tokens

    def describe_sample(self, job: Job, sizes: ModelSizes, tokens: int) -> str:
        """Describe the largest bucket, as in "at most 832x480: 81 frames, 21 latent frames, 32,760 tokens"."""
        rules = get_diffusion_rules(sizes)
        shape = find_largest_bucket(job, rules)
        frames = ""
        if shape.frames > 1:
            frames = f"{shape.frames} frames, {rules.latent_frames(shape.frames)} latent frames, "
        return f"at most {shape.size}: {frames}{tokens:,} tokens"

    def objective_settings(self, job: Job) -> dict[str, object]:
        """Return the job's `[diffusion]` settings that differ from their defaults, by dotted key."""
        changed = job.diffusion.model_dump(exclude_defaults=True)
        return {f"diffusion.{key}": value for key, value in changed.items()}

    def defaults_of_format_1(self, stored_job: Mapping[str, Any], sizes: ModelSizes) -> dict[str, JsonValue]:
        """Return the settings that reproduce the old defaults of a run with checkpoint format 1, by dotted key.

        `stored_job` is the job in that run's checkpoint. Such runs kept each file's frame rate, cropped to one aspect
        ratio, filled up a bucket's last batch, and read no repeat count from folder names.
        """
        data = stored_job["data"]
        defaults: dict[str, JsonValue] = {"data.folder_repeats": False, "data.last_batch": "fill"}
        if data["fps"] is None:
            defaults["data.fps"] = "source"
        if data["resolutions"] and not data["aspect_ratios"]:
            defaults["data.aspect_ratios"] = [1.0]
        if not (data["sizes"] or data["resolutions"] or data["aspect_ratios"]):
            defaults["data.sizes"] = [get_diffusion_rules(sizes).native.size]
        if stored_job["prepare"]["vae_tiling"]:
            defaults["prepare.vae_tiling"] = True
        return defaults


SPEC = DenoisingSpec()
