"""Builds a synthetic worst-case sample for the planner to trace, without reading the job's data."""

import math

from xbackend.data.samples import Sample
from xbackend.family import Family
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.task import load_task

#: A model family may derive a sample's length from the sample's seed, so this many seeds are compared.
_MAX_SEEDS = 64
#: If the first few seeds all give one size, the length is assumed not to depend on the seed.
_MIN_SEEDS = 3


def make_largest_sample(job: Job, model: ResolvedModel, family: Family) -> Sample:
    """Return a sample with the task's largest values, and the seed that gives the largest activations."""
    values = load_task(model).largest_values(job, family)
    samples = []
    sizes = []
    for seed in range(_MAX_SEEDS):
        sample = Sample(values, seed, position=seed)
        samples.append(sample)
        sizes.append(_count_activation_elements(family, sample))
        if len(sizes) == _MIN_SEEDS and len(set(sizes)) == 1:
            break
    return samples[sizes.index(max(sizes))]


def count_tokens(family: Family, sample: Sample) -> int:
    """Return a sample's sequence length in the hidden states, which are (batch, sequence, width)."""
    shapes = family.stream_shapes(family.make_batch([sample]))
    main_shape = next(iter(shapes.values()))
    return main_shape[1]


def _count_activation_elements(family: Family, sample: Sample) -> int:
    """Return the elements of all the tensors that one block passes to the next, for one sample."""
    shapes = family.stream_shapes(family.make_batch([sample]))
    return sum(math.prod(shape) for shape in shapes.values())
