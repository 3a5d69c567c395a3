"""Detects whether a LoRA run's `model.config` overrides changed what the frozen base model computes.

An adapter file has no model config. If the overrides matter, the adapter would be wrong on the unmodified
`model.source`, so `xb export` must write the base too.

`family.identity(config)` is the part of a config that defines the model, and `family.base_identity(config)` is the part
of that which affects an adapter. `model.config` is the source's config with the overrides merged in.
"""

from xbackend.job.model import ResolvedModel
from xbackend.job.model_formats import get_model_format
from xbackend.spec.family import Config


def overrides_change_base(model: ResolvedModel, overrides: Config) -> bool:
    """Return whether the adapter would compute something else on the unmodified source than it did in training.

    If the source's config is available, the base identities with and without `overrides` are compared. Otherwise the
    answer is True if any overridden key could matter. It is always False for randomly initialised weights.
    """
    family = model.family
    # The overrides of a pipeline's frozen components do not reach the model that has the adapter.
    own_overrides = {key: value for key, value in overrides.items() if key not in family.components}
    if not own_overrides or not model.pretrained:
        return False

    source_config = get_model_format(family).stored_config(str(model.location))
    if source_config is None:
        return any(_may_change_the_base(model, key) for key in own_overrides)

    # A run that began in the older checkpoint format 1 merged its overrides by that version's rules.
    merge = family.merge_as_format_1 if model.format_1 else family.merge
    trained_base = family.base_identity(merge(source_config, own_overrides))
    plain_base = family.base_identity(merge(source_config, {}))
    return trained_base != plain_base


def _may_change_the_base(model: ResolvedModel, key: str) -> bool:
    """Return whether overriding `key` can change what the base computes, where the source's value is unknown."""
    family = model.family
    base_identity = family.base_identity(model.config)
    if key in base_identity:
        return True
    # A key that is missing from the merged config is an alias of another key, which may matter.
    if key not in model.config:
        return True
    # A key that is in the identity but not in the base identity is known not to affect an adapter.
    if key in family.identity(model.config):
        return False

    # The identity may still be derived from the key.
    without_key = {name: value for name, value in model.config.items() if name != key}
    return family.base_identity(without_key) != base_identity
