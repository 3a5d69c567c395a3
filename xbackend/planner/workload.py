"""The largest sample that a job can have, made up from its keys."""

import math

import numpy as np
import torch

from xbackend.data.samples import Sample, Values
from xbackend.diffusion.family import DiffusionFamily
from xbackend.family import Family
from xbackend.job.diffusion_shapes import encoder_tokens, shape_choices
from xbackend.job.schema import Job
from xbackend.spec.diffusion import DiffusionRules, Shape

#: Where a family draws a sample's length, as pyramid flow does, so many draws are compared.
_DRAWS = 64


def largest_bucket(job: Job, rules: DiffusionRules) -> Shape:
    return max(shape_choices(job.data, rules), key=math.prod)


def largest_sample(job: Job, family: Family) -> Sample:
    values, sizes = _values(job, family.base), dict[int, int]()
    for draw in range(_DRAWS):
        shapes = family.stream_shapes(family.make_batch([Sample(values, draw, position=draw)]))
        sizes[draw] = sum(map(math.prod, shapes.values()))
        if draw == 2 and len({*sizes.values()}) == 1:
            break
    largest = max(sizes, key=sizes.__getitem__)
    return Sample(values, largest, position=largest)


def _values(job: Job, family: Family) -> Values:
    if not isinstance(family, DiffusionFamily):
        return dict.fromkeys(("tokens", "labels"), np.zeros(job.data.seq_len, np.int64))
    rules = family.rules
    shape = largest_bucket(job, rules)
    frame = (rules.channels, shape.height // rules.compression, shape.width // rules.compression)
    tokens = job.data.caption_tokens or rules.caption_tokens
    captions = {
        name: family.embedding_shapes(encoder_tokens(job.data, encoder, tokens))[name]
        for name, encoder in family.spec.text_encoders.items()
    }
    shapes = {"latents": (2, rules.encoded_frames(shape.frames), *frame), "image": (1, 2, 1, *frame)}
    shapes |= captions | {f"empty.{name}": size for name, size in captions.items()}
    return {name: torch.ones((), dtype=family.dtype).expand(size) for name, size in shapes.items()}
