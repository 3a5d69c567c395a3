"""Holding a job's buckets and objective to its diffusion model, before any file or weight is read."""

import math
from collections.abc import Iterator

from xbackend.job.media_tables import Look, MediaData, width_and_height
from xbackend.job.schema import Job
from xbackend.spec.family import ModelSizes
from xbackend.spec.media import MediaRules, MediaSpec, Shape
from xbackend.spec.registry import family_spec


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
