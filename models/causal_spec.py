"""What the specs of transformers' language models share: checking a config without loading transformers."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from xbackend.errors import InputError, suggest
from xbackend.spec.family import Config, FamilySpec

#: Keys that change nothing of what trained weights compute.
_INCIDENTAL_KEYS = (
    *("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"),
)
COMMON_KEYS = ("model_type", "tie_word_embeddings", *_INCIDENTAL_KEYS)
#: Odd, so that every rehearsal with TP pads it.
TOY_VOCABULARY = 259


class CausalSpec(FamilySpec):
    #: Per model type, transformers' defaults for the sizes. None means that it follows from the others.
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]]
    #: Per model type, the config's other keys.
    other_keys: ClassVar[Mapping[str, Collection[str]]]
    #: Second names that transformers accepts for a key.
    aliases: ClassVar[Mapping[str, str]] = {}
    dropout_keys: ClassVar[Collection[str]]

    def merge(self, base: Config, overrides: Config) -> Config:
        overrides = {self.aliases.get(key, key): value for key, value in overrides.items()}
        config: dict[str, Any] = {"model_type": self.name, **base, **overrides}
        sizes = self.default_sizes[config["model_type"]]
        known = {*COMMON_KEYS, *sizes, *self.other_keys[config["model_type"]], *base}
        for key in overrides:
            if key not in known:
                raise InputError(f"unknown key model.config.{key} for {config['model_type']}. {suggest(key, known)}")
        if "quantization_config" in base:
            raise InputError("model.source is quantized, and cannot be trained in full. Name the original model.")
        for key in sizes:
            value = config.get(key)
            if value is not None and (type(value) is not int or value < 1):
                raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from 1 up.")
        return config

    def with_layers(self, config: Config, layers: int) -> Config:
        return self.merge(config, {"num_hidden_layers": layers})

    def without_dropout(self, config: Config) -> Config:
        return {**config, **dict.fromkeys(self.dropout_keys, 0.0)}

    def identity(self, config: Config) -> Config:
        sizes, others = self.default_sizes[config["model_type"]], self.other_keys[config["model_type"]]
        keys = {*COMMON_KEYS, *sizes, *others} - {*_INCIDENTAL_KEYS, *self.dropout_keys}
        return {key: config.get(key, sizes.get(key)) for key in sorted(keys)}

    def size(self, config: Config, key: str, derived: int = 0) -> int:
        """A size as transformers will see it, which is `derived` if neither the config nor a default gives it."""
        return config.get(key, self.default_sizes[config["model_type"]].get(key)) or derived


def require_multiple(config_key: str, value: int, of_key: str, of: int) -> None:
    if value % of:
        raise InputError(f"the model's {config_key}, {value}, must be a multiple of its {of_key}, {of}. Set both.")
