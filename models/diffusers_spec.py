"""What the specs of diffusers' transformers share: checking a config without loading diffusers."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from xbackend.errors import InputError, suggest
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionSpec
from xbackend.spec.family import Config, without_login

from .config_values import require_activation, require_boolean, require_dropout, require_number, require_small_number

#: The byte tokenizer's, which a rehearsal's text encoders read.
TOY_VOCABULARY = 256
#: Keys that diffusers writes for itself, and those that change nothing of what trained weights compute.
_INCIDENTAL_KEYS = ("_class_name", "_diffusers_version", "_name_or_path", "dropout", "force_inference_output")
#: In a merged config: the keys that only the job gives the VAE, for the runtime to hold to its class.
NEW_VAE_KEYS = "_new_vae_keys"
#: The keys of `[diffusion]` that drop captions, and draw latents and noise levels.
FLOW_KEYS = (
    *("caption_dropout", "dropped_caption", "posterior"),
    *("timesteps", "sigmoid_scale", "shift", "resolution_shift"),
)
#: What `diffusers.models.activations.get_activation` knows.
_TIMESTEP_ACTIVATIONS = ("gelu", "mish", "relu", "silu", "swish")
#: A count of parameters in a model's name, such as 9b or a14b.
ANY_SIZE = r"(?<![a-z0-9])a?\d{1,3}b(?![a-z0-9])"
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
TOY_VAE = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2}
TOY_STACK = {"vocab_size": TOY_VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
TOY_STACK |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}


def toy_blocks(layers: int, heads: int) -> Config:
    """Of a transformer that has double blocks and then single ones."""
    doubles = math.ceil(layers / 3)
    return {
        "num_layers": doubles,
        "num_single_layers": layers - doubles,
        "num_attention_heads": heads,
        "attention_head_dim": 8,
        "axes_dims_rope": [4, 2, 2],
    }


def toy_clip() -> Config:
    return TOY_STACK | {"num_hidden_layers": 1, "max_position_embeddings": 128}


def toy_t5(width: int) -> Config:
    sizes = {"d_model": width, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return sizes | {"vocab_size": TOY_VOCABULARY, "feed_forward_proj": "gated-gelu"}


def require_whole_numbers(config: Config, key: str, count: int) -> None:
    if not isinstance(config[key], list) or [type(value) for value in config[key]] != [int] * count:
        raise InputError(f"model.config.{key} is {config[key]!r}, but must list {count} whole numbers.")


def require_rotary_axes(config: Config) -> None:
    require_whole_numbers(config, "axes_dims_rope", 3)
    if sum(config["axes_dims_rope"]) != config["attention_head_dim"]:
        raise InputError("the model's axes_dims_rope must add up to its attention_head_dim. Set both.")
    if any(width % 2 or width < 0 for width in config["axes_dims_rope"]):
        raise InputError("each of model.config.axes_dims_rope must be even: rotary embeddings turn pairs of channels.")


def _require_value_like_default(key: str, value: object, default: object) -> None:
    """Refuse an override of another kind than the stock argument's default."""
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
    #: Every argument of the stock transformer, with the value that it has where a config leaves it out.
    defaults: ClassVar[Config]
    #: Those of them that count something.
    counts: ClassVar[Collection[str]]

    @abstractmethod
    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """The configs of the VAE and the scheduler that were published with such a transformer."""

    def merge(self, base: Config, overrides: Config) -> Config:
        tables, known = (
            (VAE, *[SCHEDULER] * self.has_scheduler, *self.text_encoders),
            {*self.defaults, *_INCIDENTAL_KEYS},
        )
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
        for key, value in overrides.items():
            _require_value_like_default(key, value, self.defaults.get(key))
        usual = self.usual_parts(config)
        for name in tables:
            if table := {**base.get(name, usual.get(name, {})), **overrides.get(name, {})}:
                config[name] = without_login(table)
        if new := [key for key in overrides.get(VAE, ()) if key not in {**usual[VAE], **base.get(VAE, {})}]:
            config[NEW_VAE_KEYS] = new
        if (kind := config[VAE].get("_class_name", self.vae_class)) != self.vae_class:
            raise InputError(f"model.components.vae is a {kind}, but {self.name} needs a {self.vae_class}.")
        return config

    def without_dropout(self, config: Config) -> Config:
        return {**config, "dropout": 0.0} if "dropout" in config else config

    def identity(self, config: Config) -> Config:
        return {key: config[key] for key in sorted(self.defaults) if key not in _INCIDENTAL_KEYS}

    def with_layers(self, config: Config, layers: int) -> Config:
        """Where it has double and single blocks, the first of both, in the model's proportion."""
        if "num_single_layers" not in config:
            return {**config, "num_layers": layers}
        share = config["num_layers"] / (config["num_layers"] + config["num_single_layers"])
        doubles = max(1, round(layers * share))
        return {**config, "num_layers": doubles, "num_single_layers": layers - doubles}

    @staticmethod
    def compression(config: Config) -> int:
        """Every block of these VAEs but the last halves both sides."""
        blocks = config[VAE].get("block_out_channels", [0] * 4)
        if not isinstance(blocks, list) or not blocks:
            raise InputError(f"model.config.vae.block_out_channels is {blocks!r}, but must be a list of widths.")
        return 1 << (len(blocks) - 1)
