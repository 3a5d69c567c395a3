"""Checks the keys that a job's `model.config` sets for the scheduler and the text encoders.

diffusers and transformers silently ignore a misspelled key, so the keys are compared with those that their classes
have.
"""

import inspect
from collections.abc import Collection

from xbackend.errors import InputError, suggest
from xbackend.job.model import ResolvedModel
from xbackend.spec.diffusion import SCHEDULER, DiffusionSpec


def require_known_overrides(model: ResolvedModel) -> None:
    """Raise InputError, with a suggestion, if `model.overrides` has a key that its component does not know."""
    assert isinstance(model.family, DiffusionSpec)
    if SCHEDULER in model.overrides:
        known_keys = _list_scheduler_keys(model.config[SCHEDULER]["_class_name"])
        _require_known_keys(model, SCHEDULER, known_keys)

    for name, encoder in model.family.text_encoders.items():
        if name in model.overrides:
            _require_known_keys(model, name, _list_text_encoder_keys(encoder.stock_class))


def _list_scheduler_keys(class_name: str) -> set[str]:
    import diffusers

    signature = inspect.signature(getattr(diffusers, class_name))
    return {"_class_name", *signature.parameters}


def _list_text_encoder_keys(class_name: str) -> set[str]:
    import transformers

    default_config = getattr(transformers, class_name).config_class()
    # `attribute_map` has the other names that some keys go by.
    return {*default_config.to_dict(), *default_config.attribute_map}


def _require_known_keys(model: ResolvedModel, component: str, known_keys: Collection[str]) -> None:
    for key in model.overrides[component]:
        if key not in known_keys:
            raise InputError(f"unknown key model.config.{component}.{key}. {suggest(key, known_keys)}")
