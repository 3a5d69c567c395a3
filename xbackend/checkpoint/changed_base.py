"""Finding out whether a LoRA run's `model.config` has made its base another model than its source is."""

from xbackend.job.model import ResolvedModel
from xbackend.job.model_formats import format_of
from xbackend.spec.family import Config


def changes_the_base(model: ResolvedModel, overrides: Config) -> bool:
    """Return whether the adapter would compute something else on its plain source than it did with `overrides`."""
    family = model.family
    # The overrides of a pipeline's frozen components do not reach the model that has the adapter.
    own_overrides = {key: value for key, value in overrides.items() if key not in family.components}
    if not own_overrides or not model.pretrained:
        return False

    source_config = format_of(family).stored_config(str(model.location))
    if source_config is None:
        return any(_may_change_the_base(model, key) for key in own_overrides)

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
    # A key that the merged config lacks is another spelling of one that it has.
    if key not in model.config:
        return True
    # Such a key tells models apart, but the family has ruled that it does not matter to an adapter.
    if key in family.identity(model.config):
        return False

    # The identity may still be derived from the key.
    without_key = {name: value for name, value in model.config.items() if name != key}
    return family.base_identity(without_key) != base_identity
