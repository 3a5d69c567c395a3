"""Holding the job's `model.config` tables for the scheduler and the text encoders to the stock classes' settings."""

import inspect
from collections.abc import Collection

from xbackend.errors import InputError, suggest
from xbackend.job.model import ResolvedModel
from xbackend.spec.diffusion import SCHEDULER, DiffusionSpec


def require_known_overrides(model: ResolvedModel) -> None:
    """Both libraries would pass over a key that they do not know."""
    assert isinstance(model.family, DiffusionSpec)
    if SCHEDULER in model.overrides:
        import diffusers

        scheduler = getattr(diffusers, model.config[SCHEDULER]["_class_name"])
        _require_known(model, SCHEDULER, {"_class_name", *inspect.signature(scheduler).parameters})
    for name, encoder in model.family.text_encoders.items():
        if name in model.overrides:
            import transformers

            defaults = getattr(transformers, encoder.stock_class).config_class()
            _require_known(model, name, {*defaults.to_dict(), *defaults.attribute_map})


def _require_known(model: ResolvedModel, component: str, known: Collection[str]) -> None:
    for key in model.overrides[component]:
        if key not in known:
            raise InputError(f"unknown key model.config.{component}.{key}. {suggest(key, known)}")
