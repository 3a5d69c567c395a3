"""Shrink a job for `xb verify`, so that the reference can repeat its training in one CPU process.

`truncate_model` drops the later transformer blocks, and `shrink_batch` reduces the global batch. `identify_training`
then returns the settings and digests of the reduced job, which must match for two traces to be comparable.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from xbackend.errors import InputError
from xbackend.family import Family, named_tensors
from xbackend.hardware.host_memory import host_memory
from xbackend.job.fingerprint import fingerprint, sampled_fingerprint
from xbackend.job.lora import LoraSettings
from xbackend.job.model import ResolvedModel
from xbackend.job.saved_modules import SavedModules
from xbackend.job.schema import Job
from xbackend.job.stored import read_tensor_headers, stored_weights
from xbackend.messages import note
from xbackend.modeling.lora_targets import TargetChooser
from xbackend.modeling.selection import find_matching_parameters, list_parameters
from xbackend.runplan import Setup
from xbackend.verify.trace import Fingerprints, JsonObject, TrainingIdentity

#: A larger model, or a larger batch, would take the reference too long on a CPU.
_MAX_PARAMETERS = 1_000_000_000
_TARGET_SAMPLES = 8
#: Gradient accumulation is exercised only with at least two micro-batches.
_MIN_MICRO_BATCHES = 2
#: The reference needs weights, gradients and two moments in fp32, and as much again for activations and temporaries.
_BYTES_PER_PARAMETER = 32
#: The keys of `[optimizer]` that reach AdamW, which is the optimizer that a job is verified with.
_ADAMW_KEYS = {"name", "lr", "betas", "eps", "weight_decay", "decay_1d", "clip_grad_norm"}
#: The keys of `[memory]` that round weights, and so change what the model computes.
_QUANTIZATION_KEYS = {"frozen_dtype", "text_encoder_4bit"}


def truncate_model(job: Job, model: ResolvedModel, layers: int | None) -> ResolvedModel:
    """Return the model without dropout, and with only its first `layers` blocks.

    If `layers` is None, the model keeps as many blocks as one process can train, but at least one per pipeline stage.
    """
    depth = model.sizes.layers
    stages = job.parallel.pp * job.parallel.virtual_stages
    if layers is None:
        layers = max(_count_layers_that_fit(model), stages)
        layers = min(layers, depth)
    elif not stages <= layers <= depth:
        raise InputError(
            f"{layers} layers cannot be verified: the model has {depth} layers, and its layout has {stages} stages."
        )

    note(f"dropout is off, and the learning rate is {job.optimizer.lr:g} throughout")
    spec = model.family
    config = spec.with_layers(model.config, layers)
    config = spec.without_dropout(config)
    lora = model.lora
    if lora is not None:
        lora = replace(lora, dropout=0.0)
    freeze = model.freeze
    merged_adapter = model.merged_adapter

    if layers < depth:
        note(f"the model is cut to its first {layers} of {depth} layers, at full width (see --layers)")
        if model.sizes.experts and not spec.sizes(config).experts:
            note("warning: those layers are dense, so the experts are not verified. Raise --layers to include some")
        if lora is not None and lora.targets:
            lora = _drop_unmatched_targets(lora, spec.load(config, "fp32"))
        if lora is not None and lora.train_modules:
            lora = replace(lora, train_modules=_drop_unmatched_patterns(lora.train_modules, spec.load(config, "fp32")))
        if merged_adapter is not None:
            merged_adapter = _drop_unmatched_targets(merged_adapter, spec.load(config, "fp32"))
            if merged_adapter.adapter is None:
                merged_adapter = None
        if freeze:
            freeze = _drop_unmatched_patterns(freeze, spec.load(config, "fp32"))
    return replace(model, config=config, lora=lora, freeze=freeze, merged_adapter=merged_adapter)


def _drop_unmatched_patterns(patterns: Sequence[str], truncated_family: Family) -> tuple[str, ...]:
    """Return those patterns of `lora.train_modules` or `model.freeze` that still match something in the cut model."""
    names = list_parameters(truncated_family)
    return tuple(pattern for pattern in patterns if find_matching_parameters(pattern, truncated_family, names))


def _drop_unmatched_targets(lora: LoraSettings, truncated_family: Family) -> LoraSettings:
    """Drop the LoRA targets that match nothing in the cut model, such as those that name a late block by number.

    If no target remains, the result is a new adapter on the family's default targets.
    """
    with torch.device("meta"):
        model = truncated_family.build()
    chooser = TargetChooser(truncated_family, model, sharded_layers=())

    remaining = tuple(target for target in lora.targets or () if chooser.has_match(target))
    if not remaining:
        return replace(lora, targets=None, adapter=None, saved=SavedModules())
    return replace(lora, targets=remaining)


def _count_layers_that_fit(model: ResolvedModel) -> int:
    """Return how many of the model's blocks the reference can train on this host. The result can be below 1."""
    # Under a launcher every worker must come to the same answer, so this counts the total memory and not the free.
    parameters_that_fit = host_memory().total_bytes // _BYTES_PER_PARAMETER
    budget = min(_MAX_PARAMETERS, parameters_that_fit)

    with_one_block = _count_parameters(model, layers=1)
    per_block = _count_parameters(model, layers=2) - with_one_block
    return 1 + (budget - with_one_block) // per_block


def _count_parameters(model: ResolvedModel, layers: int) -> int:
    """Return the number of elements in the model's tensors, if the model had `layers` blocks."""
    config = model.family.with_layers(model.config, layers)
    family = model.family.load(config, "fp32")
    with torch.device("meta"):
        tensors = named_tensors(family.build(), family)
    return sum(tensor.numel() for tensor in tensors.values())


def shrink_batch(job: Job, samples: int | None) -> Job:
    """Return the resolved job with `samples` samples per update. If that is None, a small number is chosen."""
    # An interleaved pipeline takes its micro-batches in groups of one per pipeline rank.
    group_size = job.parallel.pp if job.parallel.virtual_stages > 1 else 1
    required_multiple = job.dp * group_size

    if samples is None:
        samples = _choose_batch_size(job, group_size)
    elif samples % required_multiple != 0:
        raise InputError(
            f"an update of {samples} samples cannot be split over this layout, which needs a multiple of "
            f"{required_multiple}. Use fewer devices, or give such a multiple as --samples, when recording too."
        )

    if samples != job.global_batch_size:
        note(f"an update has {samples} samples in place of {job.global_batch_size} (see --samples)")
    micro_batch_size = math.gcd(job.train.micro_batch_size, samples // required_multiple)
    return job.with_values(train={"global_batch_size": samples, "micro_batch_size": micro_batch_size})


def _choose_batch_size(job: Job, group_size: int) -> int:
    """Return a small global batch size that fills the job's pipeline with groups of `group_size` micro-batches."""
    samples_per_micro_step = job.train.micro_batch_size * job.dp
    micro_steps = max(_MIN_MICRO_BATCHES, job.parallel.pp, _TARGET_SAMPLES // samples_per_micro_step)
    groups = math.ceil(micro_steps / group_size)
    return min(job.global_batch_size, groups * group_size * samples_per_micro_step)


def identify_training(setup: Setup, steps: int) -> TrainingIdentity:
    """Return the settings and digests that identify the training of `steps` updates from `setup`."""
    job = setup.job
    model = setup.model

    weights_digest = None
    if setup.weights:
        weights_digest = sampled_fingerprint(stored_weights(setup.weights))

    return TrainingIdentity(
        steps=steps,
        layers=model.sizes.layers,
        global_batch_size=job.global_batch_size,
        seq_len=model.task.fixed_tokens(job) or 0,
        seed=job.train.seed,
        model=_describe_model(job, model),
        lora=_describe_lora(model.lora),
        optimizer=job.optimizer.model_dump(include=_ADAMW_KEYS),
        weights_digest=weights_digest,
        samples_digest=setup.data.digest(job, steps * job.global_batch_size),
        fingerprints=_fingerprint_inputs(setup),
    )


def _describe_model(job: Job, model: ResolvedModel) -> JsonObject:
    """Return the model's config, with the job's settings that change what it computes and are not at their defaults."""
    description = dict(model.family.identity(model.config))
    description.update(model.task.objective_settings(job))
    if model.task.name != model.family.default_task:
        description["train.objective"] = model.task.name
    if model.added_tokens:
        description["model.added_tokens"] = list(model.added_tokens.texts)
    if model.freeze:
        description["model.freeze"] = sorted(model.freeze)
    if model.sizes.experts:
        description.update({f"moe.{key}": value for key, value in job.moe.model_dump(exclude_defaults=True).items()})
    description.update(job.memory.model_dump(include=_QUANTIZATION_KEYS, exclude_defaults=True))
    return description


def _describe_lora(lora: LoraSettings | None) -> JsonObject | None:
    """Return the LoRA settings in a form that is the same on every machine, and so without the adapter's path."""
    if lora is None:
        return None

    description = asdict(lora)
    description["targets"] = sorted(lora.targets or ())
    description["adapter"] = bool(lora.adapter)

    # The adapter's fingerprint covers its ranks and its saved modules, and older traces have none of these keys.
    del description["doubles_fused_rank"]
    del description["saved"]
    del description["train_modules"]
    if lora.train_modules:
        description["train_modules"] = list(lora.train_modules)
    return description


def _fingerprint_inputs(setup: Setup) -> Fingerprints:
    """Digest every byte of the data, of the pretrained weights, and of the adapter that the training begins with."""
    fingerprints = Fingerprints(data=setup.data.fingerprint(setup.job))
    if setup.weights:
        fingerprints.weights = fingerprint(stored_weights(setup.weights))

    lora = setup.model.lora or setup.model.merged_adapter
    if lora is not None and lora.adapter:
        fingerprints.adapter = fingerprint(read_tensor_headers(lora.adapter))
    return fingerprints
