"""The spec of the general family, which takes every causal language model that no other family lists.

Only transformers knows such a model's keys and sizes. So the methods load it, and torch with it, when they are called.
"""

from collections.abc import Mapping
from typing import Any

from xbackend.job.nf4_source import drop_quantization_settings
from xbackend.spec.family import Config, ModelSizes, drop_paths_with_credentials
from xbackend.spec.registry import load_object

from ..causal_spec import LanguageSpec
from .presets import PRESETS


def _call(path: str, *arguments: object) -> Any:
    """Call `module:function` of this package."""
    return load_object(f"{__package__}.{path}")(*arguments)


class GeneralSpec(LanguageSpec):
    """Asks transformers, and a toy-sized copy of the model, what other specs state themselves."""

    name = "causal"
    runtime = f"{__package__}.family:CausalFamily"
    model_types = ()
    presets: Mapping[str, Config] = PRESETS
    separates_documents = True

    def list_fallback_types(self) -> list[str]:
        model_types: list[str] = _call("configs:list_causal_model_types")
        return model_types

    def merge(self, base: Config, overrides: Config) -> Config:
        base = drop_quantization_settings(drop_paths_with_credentials(base))
        merged: Config = _call("values:merge_values", base, overrides)
        return merged

    def config_warnings(self, config: Config) -> list[str]:
        warnings = super().config_warnings(config)
        if config.get("z_loss_coefficient"):
            warnings.append("the config's z_loss_coefficient is not applied: the loss is the plain cross-entropy")
        return warnings

    def ties_head(self, config: Config) -> bool:
        return bool(_call("configs:fill_defaults", config).get("tie_word_embeddings"))

    def sizes(self, config: Config) -> ModelSizes:
        sizes: ModelSizes = _call("description:describe_sizes", config)
        return sizes

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        toy: Config = _call("toy:make_toy", config, layers, heads)
        return toy

    def toy_for_proof(self, config: Config) -> Config:
        toy: Config = _call("faithful_toy:make_faithful_toy", config)
        return toy

    def with_layers(self, config: Config, layers: int) -> Config:
        cut: Config = _call("values:with_layers", config, layers)
        return cut

    def with_vocabulary(self, config: Config, size: int) -> Config:
        return self.merge(config, {"vocab_size": size})

    def without_dropout(self, config: Config) -> Config:
        changed: Config = _call("values:without_dropout", config)
        return changed

    def identity(self, config: Config) -> Config:
        identity: Config = _call("values:describe_identity", config)
        return identity


SPEC = GeneralSpec()
