"""The base class that validates and merges the configs of diffusers' transformers, without importing torch.

Throughout this module, `base` is the config of the job's `model.source`, and `overrides` is the job's `model.config`
table.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionSpec
from xbackend.spec.family import Config, drop_paths_with_credentials

from .config_values import (
    require_activation,
    require_boolean,
    require_count,
    require_dropout,
    require_number,
    require_small_number,
)

#: diffusers' own metadata, and other keys that do not affect what a trained model computes.
_INCIDENTAL_KEYS = ("_class_name", "_diffusers_version", "_name_or_path", "dropout", "force_inference_output")
#: Under this key, a merged config lists the overridden VAE keys that no known config has. They are validated against
#: the VAE's constructor once diffusers is imported.
NEW_VAE_KEYS = "_new_vae_keys"
#: The keys of a job's `[diffusion]` table that control caption dropout, latent sampling and the noise levels.
FLOW_OBJECTIVE_KEYS = (
    "caption_dropout",
    "dropped_caption",
    "posterior",
    "timesteps",
    "sigmoid_scale",
    "shift",
    "resolution_shift",
)
#: The activations that `diffusers.models.activations.get_activation` knows.
_TIMESTEP_ACTIVATIONS = ("gelu", "mish", "relu", "silu", "swish")
#: Matches a parameter count that stands as a word in a model's name, such as the end of "flux-9b" or "wan-a14b".
PARAMETER_COUNT_PATTERN = r"(?<![a-z0-9])a?\d{1,3}b(?![a-z0-9])"
#: The config of Flux's VAE, which other families use too.
FLUX_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 16,
    "sample_size": 1024,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
#: A VAE whose config does not list its blocks has this many.
_DEFAULT_VAE_BLOCKS = 4


def _require_value_like_default(key: str, value: object, default: object) -> None:
    """Raise InputError unless an override is valid for its key, or else is a boolean or a number as its default is."""
    if key == "dropout":
        require_dropout(key, value)
    elif key == "eps" or key.endswith("_eps"):
        require_small_number(key, value)
    elif key == "timestep_activation_fn":
        require_activation(key, str(value).lower(), _TIMESTEP_ACTIVATIONS)
    elif isinstance(default, bool):
        require_boolean(key, value)
    elif isinstance(default, int | float):
        require_number(key, value)


class DiffusersSpec(DiffusionSpec):
    """The base of a diffusion family's spec.

    A merged config has the transformer's arguments, and a table for each other component that has a config.
    """

    #: Every argument of the stock transformer, with the value that it has where a config leaves it out.
    defaults: ClassVar[Config]
    #: The arguments that count something, and so must be whole numbers from 1 up.
    counts: ClassVar[Collection[str]]

    @abstractmethod
    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """Return the configs of the VAE and the scheduler that were published with such a transformer."""

    def merge(self, base: Config, overrides: Config) -> Config:
        """Return the source's config `base` with the defaults filled in and the job's overrides applied.

        Raises InputError for an unknown key, an unusable value, a quantized model or another family's VAE.
        """
        self._require_known_keys(overrides)
        if "quantization_config" in base:
            raise InputError("model.source is quantized. Name the original model, and see memory.frozen_dtype.")

        config = self._merge_transformer(base, overrides)
        config |= self._merge_components(base, overrides, usual=self.usual_parts(config))

        vae_class = config[VAE].get("_class_name", self.vae_class)
        if vae_class != self.vae_class:
            raise InputError(f"model.components.vae is a {vae_class}, but {self.name} needs a {self.vae_class}.")
        return config

    def _component_tables(self) -> list[str]:
        """Return the names of the components that have a table in the config."""
        if self.has_scheduler:
            return [VAE, SCHEDULER, *self.text_encoders]
        return [VAE, *self.text_encoders]

    def _require_known_keys(self, overrides: Config) -> None:
        """Raise InputError for an override of an unknown key, or for a component's override that is not a table."""
        tables = self._component_tables()
        known = {*self.defaults, *_INCIDENTAL_KEYS, *tables}
        for key, value in overrides.items():
            if key not in known:
                raise InputError(f"unknown key model.config.{key} for {self.name}. {suggest(key, known)}")
            if key in tables and not isinstance(value, dict):
                raise InputError(f"model.config.{key} must be a table. For its path, use model.components.{key}.")

    def _merge_transformer(self, base: Config, overrides: Config) -> DocumentTable:
        """Return each argument of the transformer, from the overrides, or else the source, or else the defaults."""
        layered = {**self.defaults, **base, **overrides}
        config = {key: layered[key] for key in self.defaults}

        for key in self.counts:
            is_optional_and_unset = config[key] is None and self.defaults[key] is None
            if not is_optional_and_unset:
                require_count(key, config[key])
        for key, value in overrides.items():
            _require_value_like_default(key, value, self.defaults.get(key))
        return config

    def _merge_components(self, base: Config, overrides: Config, usual: Mapping[str, Config]) -> DocumentTable:
        """Return each component's table: the source's, or else the `usual` one, with the overrides laid over it.

        Overridden VAE keys that neither the source nor the usual config has are listed under `NEW_VAE_KEYS`.
        """
        tables: DocumentTable = {}
        for name in self._component_tables():
            stored = base.get(name, usual.get(name, {}))
            table = {**stored, **overrides.get(name, {})}
            if table:
                tables[name] = drop_paths_with_credentials(table)

        if overrides.get(VAE):
            known_vae_keys = {*usual[VAE], *base.get(VAE, {})}
            new_vae_keys = [key for key in overrides[VAE] if key not in known_vae_keys]
            if new_vae_keys:
                tables[NEW_VAE_KEYS] = new_vae_keys
        return tables

    def without_dropout(self, config: Config) -> Config:
        if "dropout" in config:
            return {**config, "dropout": 0.0}
        return config

    def identity(self, config: Config) -> Config:
        """Return the transformer's arguments that affect what it computes. They must not change when a run resumes."""
        return {key: config[key] for key in sorted(self.defaults) if key not in _INCIDENTAL_KEYS}

    def with_layers(self, config: Config, layers: int) -> Config:
        """Cut the model to `layers` blocks. One with double-stream and single-stream blocks keeps their proportion."""
        if "num_single_layers" not in config:
            return {**config, "num_layers": layers}
        double_share = config["num_layers"] / (config["num_layers"] + config["num_single_layers"])
        double_blocks = max(1, round(layers * double_share))
        return {**config, "num_layers": double_blocks, "num_single_layers": layers - double_blocks}

    @staticmethod
    def compression(config: Config) -> int:
        """Return the pixels per latent along a side. Every block of these VAEs but the last halves both sides."""
        blocks = _DEFAULT_VAE_BLOCKS
        if "block_out_channels" in config[VAE]:
            widths = config[VAE]["block_out_channels"]
            if not isinstance(widths, list) or not widths:
                raise InputError(f"model.config.vae.block_out_channels is {widths!r}, but must be a list of widths.")
            blocks = len(widths)
        return int(2 ** (blocks - 1))
