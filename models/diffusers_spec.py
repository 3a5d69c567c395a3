"""What the specs of diffusers' transformers share: checking a config without loading diffusers."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from xbackend.errors import InputError, suggest
from xbackend.spec.family import Config
from xbackend.spec.media import SCHEDULER, VAE, MediaSpec

#: The byte tokenizer's, which a rehearsal's text encoders read.
TOY_VOCABULARY = 256
#: Keys that diffusers writes for itself, and those that change nothing of what trained weights compute.
_INCIDENTAL_KEYS = ("_class_name", "_diffusers_version", "_name_or_path", "dropout", "force_inference_output")


def toy_t5(width: int) -> Config:
    sizes = {"d_model": width, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return sizes | {"vocab_size": TOY_VOCABULARY, "feed_forward_proj": "gated-gelu"}


class DiffusersSpec(MediaSpec):
    #: Every argument of the stock transformer, with the value that it has where a config leaves it out.
    defaults: ClassVar[Config]
    #: Those of them that count something.
    counts: ClassVar[Collection[str]]

    @abstractmethod
    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """The configs of the VAE and the scheduler that were published with such a transformer."""

    def merge(self, base: Config, overrides: Config) -> Config:
        tables, known = (VAE, SCHEDULER, *self.text_encoders), {*self.defaults, *_INCIDENTAL_KEYS}
        for key, value in overrides.items():
            if key not in (*known, *tables):
                raise InputError(f"unknown key model.config.{key} for {self.name}. {suggest(key, (*known, *tables))}")
            if key in tables and not isinstance(value, dict):
                raise InputError(f"model.config.{key} must be a table. For its path, use model.components.{key}.")
        if "quantization_config" in base:
            raise InputError("model.source is quantized. Name the original model, and see memory.frozen_dtype.")
        config: dict[str, Any] = {key: {**self.defaults, **base, **overrides}[key] for key in self.defaults}
        for key in self.counts:
            value = config[key]
            if (value is not None or self.defaults[key] is not None) and (type(value) is not int or value < 1):
                raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from 1 up.")
        usual = self.usual_parts(config)
        for name in tables:
            if table := {**base.get(name, usual.get(name, {})), **overrides.get(name, {})}:
                config[name] = table
        return config

    def without_dropout(self, config: Config) -> Config:
        return {**config, "dropout": 0.0} if "dropout" in config else config

    def identity(self, config: Config) -> Config:
        return {key: config[key] for key in sorted(self.defaults) if key not in _INCIDENTAL_KEYS}

    @staticmethod
    def compression(config: Config) -> int:
        """Every block of these VAEs but the last halves both sides."""
        blocks = config[VAE].get("block_out_channels", [0] * 4)
        if not isinstance(blocks, list) or not blocks:
            raise InputError(f"model.config.vae.block_out_channels is {blocks!r}, but must be a list of widths.")
        return 1 << (len(blocks) - 1)
