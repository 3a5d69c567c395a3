"""Holding a job's buckets and objective to its diffusion model, before any file or weight is read."""

import math
from collections.abc import Iterable, Iterator

from xbackend.job.media_tables import Diffusion, Look, MediaData, Prepare, Samples, width_and_height
from xbackend.job.schema import Job
from xbackend.spec.family import ModelSizes
from xbackend.spec.media import MediaRules, MediaSpec, Shape
from xbackend.spec.registry import family_spec

_MEDIA_KEYS: dict[str, Iterable[str]] = {
    "data": MediaData.model_fields,
    "prepare": Prepare.model_fields,
    "diffusion": Diffusion.model_fields,
    "sample": Samples.model_fields,
    "eval": ("noise_levels", "captions"),
    "memory": ("text_encoder_4bit",),
}


def trains_media(job: Job, sizes: ModelSizes | None) -> bool:
    if sizes:
        return sizes.media is not None
    return bool(job.model.family) and isinstance(family_spec(str(job.model.family)), MediaSpec)


def size_choices(data: MediaData, rules: MediaRules) -> list[list[tuple[int, int]]]:
    """Groups of (width, height). A file is used once per group, at the size whose aspect is nearest its own."""
    if data.sizes:
        return [list(dict.fromkeys(map(width_and_height, data.sizes)))]
    native, step = rules.native, rules.side_multiple
    if not data.resolutions and not data.aspect_ratios:
        return [[(native.width, native.height)]]

    def size(area: int, ratio: float) -> tuple[int, int]:
        width = math.sqrt(area * ratio)
        return max(round(width / step), 1) * step, max(round(area / width / step), 1) * step

    areas = [side * side for side in dict.fromkeys(data.resolutions or ())] or [native.width * native.height]
    return [list(dict.fromkeys(size(area, ratio) for ratio in data.aspect_ratios or [1.0])) for area in areas]


def frame_choices(data: MediaData, rules: MediaRules) -> list[int]:
    return sorted(set(data.frames or [rules.native.frames]))


def sample_shape(look: Look, data: MediaData, rules: MediaRules) -> Shape:
    """By default the longest bucket, at the squarest size of the first resolution, or the first size."""
    sizes = size_choices(data, rules)[0]
    usual = sizes[0] if data.sizes else min(sizes, key=lambda size: abs(math.log(size[0] / size[1])))
    width, height = width_and_height(look.size) if look.size else usual
    return Shape(look.frames or frame_choices(data, rules)[-1], height, width)


def look_problems(look: Look, rules: MediaRules, prefix: str) -> Iterator[str]:
    if look.size:
        yield from rules.size_problems(f"{prefix}size", *width_and_height(look.size))
    if look.frames:
        yield from rules.frame_problems(f"{prefix}frames", look.frames)


def media_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    data, sample = job.data, job.sample
    if sizes is None:
        return
    if (rules := sizes.media) is None:
        if any(entry.repeats for entry in data.path or ()):
            yield "data.path has repeats, which are for images and videos. Give the paths weights."
        if job.export and job.export.format:
            yield "export.format is for diffusion models. Leave it out."
        return
    if any(entry.weight for entry in data.path or ()):
        yield 'data.path has weights, which are for text. Use repeats: [{ path = "a", repeats = 3 }, ...].'
    if rules.size_is_fixed and data.caption_tokens not in (None, rules.caption_tokens):
        yield f"data.caption_tokens is set, but this model has learned positions for {rules.caption_tokens} alone."
    if data.sizes and data.aspect_ratios:
        yield "data.aspect_ratios shapes data.resolutions, but data.sizes are exact. Keep one."
    for width, height in (size for group in size_choices(data, rules) for size in group):
        yield from rules.size_problems("data.sizes" if data.sizes else "data.resolutions", width, height)
    for frames in frame_choices(data, rules):
        yield from rules.frame_problems("data.frames", frames)
    yield from look_problems(sample, rules, "sample.")
    shapes = [Shape(frame_choices(data, rules)[0], h, w) for group in size_choices(data, rules) for w, h in group]
    shapes += [sample_shape(sample, data, rules)] * bool(sample.prompts)
    if 0 < (fewest := min(data.caption_tokens or rules.caption_tokens, *map(rules.tokens, shapes))) < job.parallel.cp:
        yield f"parallel.cp = {job.parallel.cp} is more than a caption's or a bucket's {fewest} tokens. Lower it."
    if rules.needs_image and len(sample.images) != len(sample.prompts):
        yield (
            f"sample.prompts has {len(sample.prompts)} entries and sample.images {len(sample.images)}, but this model "
            "starts from an image. Give one for each prompt."
        )
    if job.export and job.export.format == "comfyui" and job.lora is None:
        yield 'export.format = "comfyui" is for adapters, but the job trains the whole model. Leave it out.'


def media_warnings(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    def changed(table: str, keys: Iterable[str]) -> list[str]:
        own, default = getattr(job, table), getattr(Job(), table)
        return [f"{table}.{key}" for key in keys if getattr(own, key) != getattr(default, key)]

    if sizes is None:
        return
    if (rules := sizes.media) is None:
        idle = {"a language model trains on text": [k for table in _MEDIA_KEYS.items() for k in changed(*table)]}
    else:
        widest, highest = map(
            max, zip(*(size for group in size_choices(job.data, rules) for size in group), strict=True)
        )
        if (bounds := rules.stock_bounds) and (widest > bounds[0] or highest > bounds[1]):
            yield (
                f"the stock pipeline renders this model at no more than {bounds[0]}x{bounds[1]}. For all the job's "
                f"sizes, it needs sample_width = {widest // rules.compression} and sample_height = "
                f"{highest // rules.compression} in the transformer's config, which model.config gives an export"
            )
        lacking = [key for key in Diffusion.model_fields if key not in rules.objective_keys]
        unconditioned = [] if rules.needs_image else changed("data", ["images"]) + changed("sample", ["images"])
        timing = ["every_steps", "every_epochs", "at_start"]
        idle = {
            "a diffusion model trains on images and videos": changed("data", ["seq_len", "tokenizer"]),
            "this model's objective has no such setting": changed("diffusion", lacking),
            "this model does not start from an image": unconditioned,
            "there are no sample.prompts": [] if job.sample.prompts else changed("sample", timing),
            "diffusion.shift is set": changed("diffusion", ["resolution_shift"] * bool(job.diffusion.shift)),
        }
    for reason, keys in idle.items():
        if keys:
            yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}"
