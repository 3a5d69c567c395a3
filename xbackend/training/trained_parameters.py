"""Checks before launch that a job's patterns match its model, and that each pipeline stage has something to train."""

from typing import NoReturn

import torch

from xbackend.engines.allocation import named_unit_tensors
from xbackend.engines.partition import partition_units, require_trained_stages
from xbackend.family import Kernels
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.modeling.loading import load_family
from xbackend.ranks import RankInfo


def check_trained_parameters(rank_info: RankInfo | None, job: Job, model: ResolvedModel) -> None:
    """Raise InputError for a pattern of `model.freeze` or `[lora]` that matches nothing, or for an idle stage."""
    family = load_family(model, "fp32")
    with torch.device("meta"):
        meta_model = family.build()

    kernels = Kernels(attention=_never_called, cross_entropy=_never_called, token_cross_entropy=_never_called)
    unit_sizes = []
    is_unit_trained = []
    for unit in family.units(meta_model, kernels):
        tensors = dict(named_unit_tensors(meta_model, unit)).values()
        unit_sizes.append(sum(tensor.numel() for tensor in tensors))
        is_unit_trained.append(any(tensor.requires_grad for tensor in tensors))

    parallel = job.parallel
    stage_count = parallel.pp * parallel.virtual_stages
    stages = partition_units(unit_sizes, stage_count, by_parameters=parallel.partition == "parameters")
    require_trained_stages(stages, is_unit_trained)


def _never_called(*arguments: object, **options: object) -> NoReturn:
    """Take the place of a kernel in units that are listed and never run."""
    raise AssertionError("a unit was run on the meta device")
