"""Shrinks a diffusion job's data and sampling settings for `--rehearse`, a short trial run with a tiny model.

`DiffusionRules` describes that tiny model: `side_multiple` is the side of one token in pixels, and `frame_step` is the
VAE's temporal compression, or None for an image model. `GENERATED_DATA` is a placeholder path for generated pictures.
"""

import math

from xbackend.job.rehearsal import GENERATED_DATA, TOY_SPLIT
from xbackend.job.schema import Job
from xbackend.spec.diffusion import TOY_CAPTION_TOKENS, DiffusionRules, Shape

_TOY_FRAMES = 9
#: The height, and the least width, of the larger toy picture in tokens.
_TOY_SIDE_TOKENS = 3
_MAX_PROMPTS = 2
_MAX_NOISE_LEVELS = 2
_DENOISING_STEPS = 2
#: The keys of `[data]` that name the job's own files, or shape them.
_CLEARED_KEYS = ("captions", "images", "folder", "file_key", "resolutions", "aspect_ratios", "llama_tokens")


def with_toy_media(job: Job, rules: DiffusionRules) -> Job:
    """Return the job with two tiny sizes and two short lengths, so that shapes vary between its few updates."""
    largest = _choose_largest_toy_shape(rules, cp=job.parallel.cp)
    sizes = [largest.size]
    if not rules.size_is_fixed:
        sizes.append(f"{largest.width}x{largest.height - rules.side_multiple}")
    shorter = max(largest.frames - (rules.frame_step or 0), 1)

    data: dict[str, object] = dict.fromkeys(_CLEARED_KEYS)
    data |= {
        "sizes": sizes,
        "frames": sorted({largest.frames, shorter}),
        "fps": "source",
        "skip_frames": 0,
        "short_clips": "pad",
        "repeats": 1,
        # Filling every bucket's last batch lets the few updates meet all the buckets.
        "last_batch": "fill",
        "caption_tokens": max(TOY_CAPTION_TOKENS, job.parallel.cp),
    }
    if any(job.data.split[1:]):
        data["split"] = list(TOY_SPLIT)

    prompts = job.sample.prompts[:_MAX_PROMPTS]
    first_frames = []
    if rules.needs_image:
        first_frames = [GENERATED_DATA for _ in prompts]

    return job.with_values(
        data=data,
        sample={"prompts": prompts, "images": first_frames, "size": None, "frames": None, "steps": _DENOISING_STEPS},
        eval={"noise_levels": job.eval.noise_levels[:_MAX_NOISE_LEVELS]},
    )


def _choose_largest_toy_shape(rules: DiffusionRules, *, cp: int) -> Shape:
    """Return the largest shape of the rehearsal, wide enough for `cp` context-parallel ranks to share its tokens."""
    if rules.size_is_fixed:
        return rules.native

    # The smaller bucket has two rows of tokens, and every context-parallel rank needs one of its tokens.
    columns = max(_TOY_SIDE_TOKENS, math.ceil(cp / 2))
    return Shape(
        frames=_TOY_FRAMES if rules.frame_step else 1,
        height=_TOY_SIDE_TOKENS * rules.side_multiple,
        width=columns * rules.side_multiple,
    )
