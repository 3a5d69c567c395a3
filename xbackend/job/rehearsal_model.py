"""Build the `[model]` and `[lora]` tables of a rehearsal: the job's architecture at toy size, with random weights."""

import math
import re

from xbackend.errors import InputError
from xbackend.job.layout_problems import NF4_BLOCK_ELEMENTS, find_nf4_problems
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job, Lora, Model
from xbackend.spec.family import ModelSizes
from xbackend.spec.registry import family_spec

# The toy model's smallest depth and head count. Common layouts divide them (TP of 1 to 4, PP of 2, 4 or 8), and so
# train the same model. The heads grow to a multiple of TP, and the layers to one for each pipeline stage. Neither CP
# nor PP has to divide them: context parallelism pads the heads, and pipeline stages may differ in depth.
MIN_TOY_LAYERS = 8
_MIN_TOY_HEADS = 12

#: A part of a dotted name that chooses layers by number, such as the middle of `layers.7.mlp`, `layers.1*.mlp` or
#: `layers.[0-7].mlp`.
_LAYER_CHOICE = re.compile(r"(?<![^.])[\d\[][^.]*")


def build_toy_model(job: Job, real_model: ResolvedModel | None) -> Model:
    """Return the `[model]` table of the job's architecture at toy size.

    `real_model` is None if the model's config is not on this machine. The job must then name its `model.family`.
    """
    if real_model:
        family = real_model.family
        real_config = real_model.config
    elif job.model.family:
        family = family_spec(job.model.family)
        real_config = job.model.config
    else:
        raise InputError(
            f"a rehearsal downloads nothing, and the config of {job.model.source} is not on this machine. "
            "Name its family with --set model.family=NAME."
        )

    layers = max(MIN_TOY_LAYERS, job.parallel.pp * job.parallel.virtual_stages)
    heads = math.lcm(_MIN_TOY_HEADS, job.parallel.tp)
    while True:
        toy_model = Model(
            family=family.name,
            init="random",
            config=dict(family.toy(real_config, layers, heads)),
            components=family.toy_components(),
            added_tokens=job.model.added_tokens,
            freeze=_drop_layer_choices(job.model.freeze),
        )

        # Under NF4, each tensor-parallel rank needs whole quantization blocks, so the toy is widened until it has them.
        # With a block's worth of heads per rank, more would not help, and the job's checks report the problem.
        splits_nf4_blocks = any(find_nf4_problems(job, compute_toy_sizes(toy_model)))
        if not splits_nf4_blocks or heads >= NF4_BLOCK_ELEMENTS * job.parallel.tp:
            return toy_model
        heads *= 2


def compute_toy_sizes(toy_model: Model) -> ModelSizes:
    """Return the dimensions of a toy model, which has no source, so that its `config` describes all of it."""
    family = family_spec(str(toy_model.family))
    source_config: dict[str, object] = {}
    return family.sizes(family.merge(source_config, toy_model.config))


def build_toy_lora(lora: Lora | None) -> Lora | None:
    """Return the `[lora]` table for the toy model, which has no adapter to continue and other layers than the real one.

    A target that chooses layers by number gets all of them: `layers.2[0-7].q_proj` becomes `layers.*.q_proj`.
    """
    if lora is None:
        return None
    targets = None
    if lora.targets:
        targets = sorted({_LAYER_CHOICE.sub("*", target) for target in lora.targets})
    train_modules = _drop_layer_choices(lora.train_modules)
    return lora.model_copy(update={"adapter": None, "targets": targets, "train_modules": train_modules})


def _drop_layer_choices(patterns: list[str]) -> list[str]:
    """Return the patterns that do not choose layers by number. The toy model may lack the layers of the others."""
    return [pattern for pattern in patterns if not _LAYER_CHOICE.search(pattern)]
