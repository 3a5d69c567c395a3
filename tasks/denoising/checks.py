"""Validates a job's settings against the shapes that its diffusion model accepts, before any data is read."""

from collections.abc import Iterator

from xbackend.job.diffusion_shapes import explicit_shapes, frame_choices, sample_shape, shape_choices, size_choices
from xbackend.job.diffusion_tables import Diffusion, DiffusionData, GenerationSettings, parse_pixel_size
from xbackend.job.idle_keys import changed_keys, warn_no_effect
from xbackend.job.schema import Job
from xbackend.spec.diffusion import DiffusionRules

#: The keys of `[eval]` and of `[sample]` that schedule evaluation and sampling.
_TIMING_KEYS = ("every_steps", "every_epochs", "at_start")


def find_job_problems(job: Job, rules: DiffusionRules) -> Iterator[str]:
    """Yield a message for each key that the model cannot take."""
    data = job.data
    sample = job.sample
    if any(entry.weight for entry in data.path or ()):
        yield 'data.path has weights, which are for text. Use repeats: [{ path = "a", repeats = 3 }, ...].'

    if rules.size_is_fixed and data.caption_tokens not in (None, rules.caption_tokens):
        yield f"data.caption_tokens is set, but this model has learned positions for {rules.caption_tokens} alone."

    yield from _find_size_problems(data, rules)
    yield from _find_frame_problems(data, rules)
    yield from find_generation_problems(sample, rules, key_prefix="sample.")
    yield from _find_context_parallel_problems(job, rules)

    if rules.needs_image and len(sample.images) != len(sample.prompts):
        yield (
            f"sample.prompts has {len(sample.prompts)} entries and sample.images {len(sample.images)}, but this model "
            "starts from an image. Give one for each prompt."
        )

    if job.export and job.export.format == "comfyui" and job.lora is None:
        yield 'export.format = "comfyui" is for adapters, but the job trains the whole model. Leave it out.'


def find_generation_problems(settings: GenerationSettings, rules: DiffusionRules, *, key_prefix: str) -> Iterator[str]:
    """Yield a message if the model cannot generate this size or length. `key_prefix` is "sample." or "--"."""
    if settings.size:
        width, height = parse_pixel_size(settings.size)
        yield from rules.size_problems(f"{key_prefix}size", width, height)
    if settings.frames:
        yield from rules.frame_problems(f"{key_prefix}frames", settings.frames)


def _find_size_problems(data: DiffusionData, rules: DiffusionRules) -> Iterator[str]:
    """Yield a message for conflicting size settings, and for each bucket size that the model cannot take."""
    if data.sizes and data.aspect_ratios:
        yield "data.aspect_ratios applies only to data.resolutions, but the job sets exact data.sizes. Keep one."

    key = "data.sizes" if data.sizes else "data.resolutions"
    for group in size_choices(data, rules):
        for width, height in group:
            yield from rules.size_problems(key, width, height)


def _find_frame_problems(data: DiffusionData, rules: DiffusionRules) -> Iterator[str]:
    """Yield a message for conflicting or invalid clip lengths, from `data.frames` or sizes such as "832x480x81"."""
    key = "data.frames"
    sizes_with_frames = explicit_shapes(data)
    if sizes_with_frames:
        key = "data.sizes"
        if len(sizes_with_frames) != len(data.sizes or ()):
            yield "data.sizes gives only some of its entries a number of frames. Give one to all of them, or to none."
        if data.frames:
            yield "data.frames is set, but the entries of data.sizes have their own numbers of frames. Keep one."

    for frames in frame_choices(data, rules):
        yield from rules.frame_problems(key, frames)


def _find_context_parallel_problems(job: Job, rules: DiffusionRules) -> Iterator[str]:
    """Yield a message if a caption or a picture has fewer tokens than there are context-parallel ranks."""
    shapes = shape_choices(job.data, rules)
    if job.sample.prompts:
        shapes.append(sample_shape(job.sample, job.data, rules))

    lengths = [rules.tokens(shape) for shape in shapes]
    lengths.append(job.data.caption_tokens or rules.caption_tokens)
    if job.data.llama_tokens:
        lengths.append(job.data.llama_tokens)

    fewest = min(lengths)
    if 0 < fewest < job.parallel.cp:
        yield f"parallel.cp = {job.parallel.cp} is more than a caption's or a bucket's {fewest} tokens. Lower it."


def find_job_warnings(job: Job, rules: DiffusionRules) -> Iterator[str]:
    """Yield a message for each key that will not do what the user probably expects."""
    # Some diffusers pipelines have a size limit in the transformer's config. A full export raises that limit, but an
    # adapter is loaded with the original config.
    if job.lora and rules.max_pipeline_size and _has_size_above(job.data, rules, rules.max_pipeline_size):
        max_width, max_height = rules.max_pipeline_size
        yield (
            f"the stock pipeline refuses sizes above {max_width}x{max_height} for this adapter's base. "
            "`xb export --merge` writes a pipeline that renders all the job's sizes"
        )

    yield from _find_ineffective_keys(job, rules)


def _find_ineffective_keys(job: Job, rules: DiffusionRules) -> Iterator[str]:
    """Yield a message for each key that differs from its default but has no effect on this job."""
    boundary_keys = ["reset_attention_mask", "reset_position_ids", "eod_mask_loss", "eod_token"]
    chat_keys = ["chat_template", "columns", "packing"]
    text_keys = changed_keys(job, "data", ["seq_len", "tokenizer", *boundary_keys, *chat_keys])
    text_keys += changed_keys(job, "dpo", ["beta", "sft_weight"])
    yield from warn_no_effect(text_keys, "a diffusion model trains on images and videos")

    unsupported_keys = [key for key in Diffusion.model_fields if key not in rules.objective_keys]
    yield from warn_no_effect(
        changed_keys(job, "diffusion", unsupported_keys), "this model's objective has no such setting"
    )

    if not rules.needs_image:
        image_keys = changed_keys(job, "data", ["images"]) + changed_keys(job, "sample", ["images"])
        yield from warn_no_effect(image_keys, "this model does not start from an image")

    if not job.sample.prompts:
        yield from warn_no_effect(changed_keys(job, "sample", _TIMING_KEYS), "there are no sample.prompts")

    if job.diffusion.shift:
        yield from warn_no_effect(changed_keys(job, "diffusion", ["resolution_shift"]), "diffusion.shift is set")

    has_validation_data = job.eval.path or any(job.data.split[1:2])
    if not has_validation_data:
        for key in changed_keys(job, "eval", _TIMING_KEYS):
            yield f"{key} has no effect: data.split leaves nothing for validation, and there is no eval.path"


def _has_size_above(data: DiffusionData, rules: DiffusionRules, bounds: tuple[int, int]) -> bool:
    """Return whether any of the job's sizes is wider or higher than `bounds`, which are (width, height)."""
    max_width, max_height = bounds
    for group in size_choices(data, rules):
        if any(width > max_width or height > max_height for width, height in group):
            return True
    return False
