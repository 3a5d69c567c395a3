"""Cutting a job down to what `xb verify` can repeat in one process, and saying so."""

import math
from dataclasses import asdict, replace

import torch

from xbackend.errors import InputError
from xbackend.family import Family, named_tensors
from xbackend.hardware.host_memory import host_memory
from xbackend.job.fingerprint import fingerprint, sampled_fingerprint
from xbackend.job.lora import LoraSettings
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.job.stored import stored_weights, tensors_in
from xbackend.messages import note
from xbackend.modeling.lora import layers_named
from xbackend.runplan import Setup
from xbackend.verify.trace import Fingerprints, Subject

#: More would take the reference too long on a CPU.
_MOST_PARAMETERS = 1_000_000_000
_MOST_SAMPLES = 8
#: Weights, gradients and two moments in fp32, and as much again for activations and temporaries.
_BYTES_PER_PARAMETER = 32
#: The keys of `[optimizer]` that reach AdamW, which is what a job is verified with.
_ADAMW_KEYS = {"name", "lr", "betas", "eps", "weight_decay", "decay_1d", "clip_grad_norm"}


def cut_model(job: Job, model: ResolvedModel, layers: int | None) -> ResolvedModel:
    """Without dropout, and with `layers` blocks, or else as many as one process can hold."""
    spec, depth, stages = model.family, model.sizes.layers, job.parallel.pp * job.parallel.virtual_stages
    if layers is None:
        layers = min(max(_layers_that_fit(model), stages), depth)
    elif not stages <= layers <= depth:
        raise InputError(f"{layers} layers cannot be verified: the model has {depth}, and its layout {stages} stages.")
    note(f"dropout is off, and the learning rate is {job.optimizer.lr:g} throughout")
    lora = model.lora and replace(model.lora, dropout=0.0)
    config = spec.without_dropout(spec.with_layers(model.config, layers))
    if layers < depth:
        note(f"the model is cut to its first {layers} of {depth} layers, at full width (see --layers)")
        if lora and lora.targets:
            lora = _with_remaining_targets(lora, model.family.load(config, "fp32"))
    return replace(model, config=config, lora=lora)


def _with_remaining_targets(lora: LoraSettings, cut: Family) -> LoraSettings:
    """Targets that are named by number may be among the layers that were cut."""
    with torch.device("meta"):
        modules = [name for name, _ in cut.build().named_modules()]
    kept = tuple(target for target in lora.targets or () if layers_named(target, modules))
    return replace(lora, targets=kept or None, adapter=lora.adapter if kept else None)


def _layers_that_fit(model: ResolvedModel) -> int:
    def parameters(layers: int) -> int:
        family = model.family.load(model.family.with_layers(model.config, layers), "fp32")
        with torch.device("meta"):
            return sum(tensor.numel() for tensor in named_tensors(family.build(), family).values())

    # The total and not what is free, since under a launcher every worker must come to the same answer.
    most = min(_MOST_PARAMETERS, host_memory().total_bytes // _BYTES_PER_PARAMETER)
    one, two = parameters(1), parameters(2)
    return int(1 + (most - one) // (two - one))


def cut_batch(job: Job, size: int | None) -> Job:
    """The settled job with `size` samples per update, or else with few, but enough to fill a pipeline."""
    parallel, micro = job.parallel, job.train.micro_batch_size
    rounds = parallel.pp if parallel.virtual_stages > 1 else 1
    if size is None:
        one = micro * job.dp
        micro_batches = -(-max(2, parallel.pp, _MOST_SAMPLES // one) // rounds) * rounds
        size = min(job.global_batch_size, micro_batches * one)
    elif size % (job.dp * rounds):
        raise InputError(
            f"an update of {size} samples cannot be dealt out to this layout, which needs a multiple of "
            f"{job.dp * rounds}. Use fewer devices, or give such a multiple as --samples, when recording too."
        )
    if size != job.global_batch_size:
        note(f"an update has {size} samples in place of {job.global_batch_size} (see --samples)")
    micro = math.gcd(micro, size // (job.dp * rounds))
    return job.with_values(train={"global_batch_size": size, "micro_batch_size": micro})


def _changed(job: Job, model: ResolvedModel) -> dict[str, object]:
    """Settings beside the config that change what the model computes, where they are not the defaults."""
    objective = model.task.objective_settings(job)
    if model.task.name != model.family.default_task:
        objective["train.objective"] = model.task.name
    stored = job.memory.model_dump(include={"frozen_dtype", "text_encoder_4bit"}, exclude_defaults=True)
    return objective | stored


def subject_of(setup: Setup, steps: int) -> Subject:
    job, model, lora = setup.job, setup.model, None
    if settings := model.lora:
        lora = asdict(settings) | {"targets": sorted(settings.targets or ()), "adapter": bool(settings.adapter)}
    return Subject(
        steps=steps,
        layers=model.sizes.layers,
        global_batch_size=job.global_batch_size,
        seq_len=model.task.fixed_tokens(job) or 0,
        seed=job.train.seed,
        model={**model.family.identity(model.config), **_changed(job, model)},
        lora=lora,
        optimizer=job.optimizer.model_dump(include=_ADAMW_KEYS),
        weights=sampled_fingerprint(stored_weights(setup.weights)) if setup.weights else None,
        data=setup.data.digest(job, steps * job.global_batch_size),
        fingerprints=_fingerprints(setup),
    )


def _fingerprints(setup: Setup) -> Fingerprints:
    fingerprints = Fingerprints(data=setup.data.fingerprint(setup.job))
    if setup.weights:
        fingerprints.weights = fingerprint(stored_weights(setup.weights))
    adapter = setup.model.lora or setup.model.merged_adapter
    if adapter and adapter.adapter:
        fingerprints.adapter = fingerprint(tensors_in(adapter.adapter))
    return fingerprints
