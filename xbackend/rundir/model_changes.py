"""Describe how a job's model differs from the model in the checkpoint that the job would resume.

A `ModelRecord` has a model's family, config and LoRA settings, and a hash (`fingerprint`) of its initial weights, which
is None if they were random.
"""

import json
from collections.abc import Iterator

from xbackend.rundir.manifest import ModelRecord
from xbackend.spec.registry import family_spec


def describe_model_changes(old: ModelRecord, new: ModelRecord) -> Iterator[str]:
    """Yield a clause for each way in which the checkpoint's model, `old`, is not the job's."""
    if old.family != new.family:
        yield describe_change("model.family", old.family, new.family)
        return

    spec = family_spec(old.family)
    before = spec.identity(old.config)
    now = spec.identity(new.config)
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            yield describe_change(f"model.config.{key}", before.get(key), now.get(key))

    if old.fingerprint != new.fingerprint:
        old_start = _describe_initial_weights(old)
        new_start = _describe_initial_weights(new)
        if old_start == new_start:
            yield f"it began with {old_start}, which have changed"
        else:
            yield f"it began with {old_start}, not {new_start}"

    if old.added_tokens != new.added_tokens:
        yield describe_change("model.added_tokens", old.added_tokens, new.added_tokens)
    # A frozen parameter has no optimizer state.
    if set(old.freeze) != set(new.freeze):
        yield describe_change("model.freeze", old.freeze, new.freeze)
    yield from _describe_lora_changes(old, new)


def _describe_lora_changes(old: ModelRecord, new: ModelRecord) -> Iterator[str]:
    """Yield a clause for each difference in LoRA settings that keeps the checkpoint, `old`, from being resumed."""
    if old.lora is None or new.lora is None:
        if old.lora:
            yield "it trains a LoRA, and the job does not"
        elif new.lora:
            yield "it trains the full model, and the job trains a LoRA"
        return

    if old.lora.rank != new.lora.rank:
        yield describe_change("lora.rank", old.lora.rank, new.lora.rank)
    if sorted(old.lora.targets or ()) != sorted(new.lora.targets or ()):
        yield describe_change("lora.targets", old.lora.targets, new.lora.targets)
    if old.lora.train_modules != new.lora.train_modules:
        yield describe_change("lora.train_modules", old.lora.train_modules, new.lora.train_modules)
    if old.lora.adapter != new.lora.adapter:
        yield "it did not begin with the job's lora.adapter"

    # Random frozen weights are not stored. They are drawn again on a resume, so the seed must be the same.
    has_random_base = old.fingerprint is None
    if has_random_base and (old.seed != new.seed or old.no_zeros != new.no_zeros):
        if old.no_zeros:
            yield "its frozen weights were drawn for a rehearsal"
        else:
            yield f"its frozen weights were drawn from train.seed = {old.seed}"


def describe_reference_changes(old: ModelRecord, new: ModelRecord) -> Iterator[str]:
    """Yield a clause for each further change in the starting model, which matters only to a task such as DPO.

    Any other task takes all its weights from the checkpoint, and never looks at the starting ones again.
    """
    if old.merged_adapter != new.merged_adapter:
        yield "the adapter beside the weights of model.source has changed"
    if old.fingerprint is None and old.seed != new.seed:
        yield f"its random weights were drawn from train.seed = {old.seed}"
    if old.lora and old.lora.adapter:
        yield from describe_scale_changes(old, new)


def describe_scale_changes(old: ModelRecord, new: ModelRecord) -> Iterator[str]:
    """Yield a clause for each change in the settings that scale a LoRA's output. A resumed run may change those."""
    if old.lora is None or new.lora is None:
        return
    if old.lora.alpha != new.lora.alpha:
        yield describe_change("lora.alpha", old.lora.alpha, new.lora.alpha)
    if old.lora.rslora != new.lora.rslora:
        yield describe_change("lora.rslora", old.lora.rslora, new.lora.rslora)


def _describe_initial_weights(model: ModelRecord) -> str:
    if model.fingerprint:
        return f"the weights of {model.location}"
    return "random weights"


def describe_change(key: str, old: object, new: object) -> str:
    """Return a clause such as `train.seed was 42, and is now 1`. None is shown as "unset"."""

    def format_value(value: object) -> str:
        return "unset" if value is None else json.dumps(value)

    return f"{key} was {format_value(old)}, and is now {format_value(new)}"
