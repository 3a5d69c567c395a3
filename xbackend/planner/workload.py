"""The largest sample that a job can have, made up from its keys."""

import math

from xbackend.data.samples import Sample
from xbackend.family import Family
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.task import load_task

#: Where a family draws a sample's length, as pyramid flow does, so many draws are compared.
_DRAWS = 64


def largest_sample(job: Job, model: ResolvedModel, family: Family) -> Sample:
    values, sizes = load_task(model).largest_values(job, family), dict[int, int]()
    for draw in range(_DRAWS):
        shapes = family.stream_shapes(family.make_batch([Sample(values, draw, position=draw)]))
        sizes[draw] = sum(map(math.prod, shapes.values()))
        if draw == 2 and len({*sizes.values()}) == 1:
            break
    largest = max(sizes, key=sizes.__getitem__)
    return Sample(values, largest, position=largest)
