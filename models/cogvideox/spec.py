"""Validates CogVideoX configs, and reports the video shapes that a model takes. This module does not import torch."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, TOY_CAPTION_TOKENS, VAE, DiffusionRules, LogNormal, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..diffusers_spec import FLOW_OBJECTIVE_KEYS, DiffusersSpec
from ..toy_configs import TOY_VAE, toy_t5
from .foreign import find_foreign_trainer
from .presets import CONFIG_V15, NAME_PATTERNS, PRESET_BY_HUB_NAME, PRESETS, guess_hub_names, infer_config

_V15_NATIVE_SHAPE = Shape(frames=81, height=768, width=1360)
#: Regular-expression substitutions that turn diffusers' name for a layer into ComfyUI's.
_COMFYUI_NAMES = {
    r"^transformer_blocks\b": "blocks",
    r"attn1\.to_([qkv])$": r"\1",  # attn1.to_q -> q
    r"attn1\.to_out\.0$": "attn_out",
    r"ff\.net\.0\.proj$": "ff_proj",
    r"ff\.net\.2$": "ff_out",
    r"^(time|ofs)_embedding\.": r"\1_embedding_",  # time_embedding.linear_1 -> time_embedding_linear_1
}
_OBJECTIVE_KEYS = (*FLOW_OBJECTIVE_KEYS, "snr_gamma", "noise_offset")
_IMAGE_OBJECTIVE_KEYS = ("image_dropout", "image_noise_draws")
#: The strength of the noise that the published image-to-video training adds to the first frame's pixels.
_IMAGE_NOISE = LogNormal(log_mean=-3.0, log_std=0.5)
#: The keys that select a variant of the architecture. The toy model copies them from the real one.
_KEPT_IN_TOY = (
    "in_channels",
    "out_channels",
    "patch_size_t",
    "patch_bias",
    "use_rotary_positional_embeddings",
    "use_learned_positional_embeddings",
    SCHEDULER,
)


def _is_version_15(config: Config) -> bool:
    """Return whether the model is of version 1.5, whose patches span frames."""
    return bool(config["patch_size_t"])


def _is_sample_size_only_a_limit(config: Config) -> bool:
    """Return whether `sample_width` and `sample_height` only limit the rotary table, and do not affect its values."""
    return _is_version_15(config) and not config["use_learned_positional_embeddings"]


class CogVideoXSpec(DiffusersSpec):
    """CogVideoX 1.0 and 1.5, from text or from an image."""

    name = "cogvideox"
    runtime = f"{__package__}.family:CogVideoXFamily"
    model_types = ("CogVideoXTransformer3DModel",)
    vae_class = "AutoencoderKLCogVideoX"
    text_encoders: Mapping[str, TextEncoder] = {
        "text_encoder": TextEncoder("T5EncoderModel", "tokenizer", is_large=True)
    }
    presets: Mapping[str, Config] = PRESETS
    published: Mapping[str, str] = PRESET_BY_HUB_NAME
    name_patterns: Mapping[str, str | None] = NAME_PATTERNS
    #: Every argument of diffusers' transformer, with its default.
    defaults: ClassVar[Config] = {
        "num_layers": 30,
        "num_attention_heads": 30,
        "attention_head_dim": 64,
        "in_channels": 16,
        "out_channels": 16,
        "time_embed_dim": 512,
        "ofs_embed_dim": None,
        "text_embed_dim": 4096,
        "sample_width": 90,
        "sample_height": 60,
        "sample_frames": 49,
        "max_text_seq_length": 226,
        "patch_size": 2,
        "patch_size_t": None,
        "patch_bias": True,
        "temporal_compression_ratio": 4,
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "dropout": 0.0,
        "attention_bias": True,
        "activation_fn": "gelu-approximate",
        "timestep_activation_fn": "silu",
        "norm_elementwise_affine": True,
        "norm_eps": 1e-5,
        "spatial_interpolation_scale": 1.875,
        "temporal_interpolation_scale": 1.0,
        "use_rotary_positional_embeddings": False,
        "use_learned_positional_embeddings": False,
    }
    #: The arguments that must be positive integers.
    counts: ClassVar[Collection[str]] = (
        "num_layers",
        "num_attention_heads",
        "attention_head_dim",
        "in_channels",
        "out_channels",
        "time_embed_dim",
        "ofs_embed_dim",
        "text_embed_dim",
        "sample_width",
        "sample_height",
        "sample_frames",
        "max_text_seq_length",
        "patch_size",
        "patch_size_t",
        "temporal_compression_ratio",
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """Return the published configs of the VAE and the scheduler, for a source that has none."""
        is_2b = not config["use_rotary_positional_embeddings"]
        return {
            VAE: {"scaling_factor": 1.15258426 if is_2b else 0.7, "invert_scale_latents": _is_version_15(config)},
            # No published model uses the scheduler class's own defaults.
            SCHEDULER: {
                "_class_name": "CogVideoXDDIMScheduler",
                "prediction_type": "v_prediction",
                "clip_sample": False,
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
                "snr_shift_scale": 3.0 if is_2b else 1.0,
            },
        }

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, and refuse unsupported channels, head sizes, activations and prediction types."""
        config = super().merge(base, overrides)
        if config["in_channels"] not in (config["out_channels"], 2 * config["out_channels"]):
            raise InputError("the model's in_channels must be its out_channels, or for image-to-video twice that.")
        if config["use_rotary_positional_embeddings"] and config["attention_head_dim"] % 16:
            raise InputError("with rotary embeddings, model.config.attention_head_dim must be a multiple of 16.")
        if config["activation_fn"] not in ("gelu", "gelu-approximate"):
            raise InputError(f"the model's activation_fn is {config['activation_fn']!r}, but must be a GELU.")
        if config[SCHEDULER].get("prediction_type") != "v_prediction":
            raise InputError(
                'CogVideoX predicts velocity. Set model.config.scheduler.prediction_type = "v_prediction".'
            )
        return config

    def sizes(self, config: Config) -> ModelSizes:
        heads = config["num_attention_heads"]
        return ModelSizes(
            layers=config["num_layers"],
            width=heads * config["attention_head_dim"],
            split_by_tp={"attention heads": heads},
            diffusion=self.rules(config),
            row_parallel_inputs={"attention channels": heads * config["attention_head_dim"]},
        )

    def rules(self, config: Config) -> DiffusionRules:
        """Return the video shapes that the model takes, and its defaults for generation."""
        compression = self.compression(config)
        native = Shape(
            frames=config["sample_frames"],
            height=config["sample_height"] * compression,
            width=config["sample_width"] * compression,
        )
        # For version 1.5, this is the largest width and height that diffusers' pipeline can render with the config.
        max_pipeline_size = None
        if _is_version_15(config):
            max_pipeline_size = (native.width, native.height)
            if native.height * native.width > _V15_NATIVE_SHAPE.height * _V15_NATIVE_SHAPE.width:
                native = _V15_NATIVE_SHAPE  # The config's size is an upper limit, and not the trained size.

        needs_image = config["in_channels"] > config["out_channels"]
        objective_keys: tuple[str, ...] = _OBJECTIVE_KEYS
        if needs_image:
            objective_keys += _IMAGE_OBJECTIVE_KEYS
        return DiffusionRules(
            native=native,
            fps=16 if _is_version_15(config) else 8,
            guidance_scale=6.0,
            caption_tokens=config["max_text_seq_length"],
            compression=compression,
            patch=config["patch_size"],
            frame_step=config["temporal_compression_ratio"],
            frame_patch=config["patch_size_t"] or 1,
            needs_image=needs_image,
            image_noise=_IMAGE_NOISE,
            size_is_fixed=config["use_learned_positional_embeddings"],
            max_pipeline_size=max_pipeline_size,
            channels=config["out_channels"],
            text_width=config["text_embed_dim"],
            objective_keys=objective_keys,
        )

    def config_for_size(self, config: Config, width: int, height: int) -> Config:
        """Return the config changes that let the stock pipeline render `width` x `height` pixels, if any can.

        Only version 1.5 without learned positions has a rotary table that can be enlarged without moving positions.
        """
        if not _is_sample_size_only_a_limit(config):
            return {}
        compression = self.compression(config)
        needed = {"sample_width": width // compression, "sample_height": height // compression}
        return {key: side for key, side in needed.items() if side > config[key]}

    def base_identity(self, config: Config) -> Config:
        """Return the config keys that a LoRA adapter depends on. Keys that only limit the rotary table are left out."""
        identity = dict(self.identity(config))
        if _is_sample_size_only_a_limit(config):
            del identity["sample_width"]
            del identity["sample_height"]
        return identity

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        """Return the config of a tiny model of the same variant, with a tiny VAE and text encoder."""
        # Where the model's files are absent, `config` has only the job's overrides, and version 1.5 is assumed.
        is_complete = "_class_name" in config or self.defaults.keys() <= config.keys()
        config = self.merge(config, overrides={}) if is_complete else self.merge(CONFIG_V15, overrides=config)

        toy = {key: config[key] for key in _KEPT_IN_TOY}
        toy |= {
            "num_layers": layers,
            "num_attention_heads": heads,
            "attention_head_dim": 16,
            "time_embed_dim": 32,
            "sample_height": 6,
            "sample_width": 6,
            "sample_frames": 9,
            "max_text_seq_length": TOY_CAPTION_TOKENS,
            "ofs_embed_dim": 32 if config["ofs_embed_dim"] else None,
            "text_embed_dim": 64,
            "text_encoder": toy_t5(64),
            VAE: {**self.usual_parts(config)[VAE], **TOY_VAE, "latent_channels": config["out_channels"]},
        }
        return {key: value for key, value in toy.items() if value is not None}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """Infer a config from the names and shapes of a weight file's tensors. Return None if it is not CogVideoX."""
        return infer_config(shapes, self.defaults)

    def refuse_foreign(self, key: str, path: Path, names: Collection[str]) -> None:
        """Raise InputError if `path` is another trainer's checkpoint.

        `key` is the job key that gave the path, and `names` are the names of the checkpoint's tensors, if known.
        """
        trainer = find_foreign_trainer(path, names)
        if trainer is None:
            return
        equivalents = " or ".join(f"THUDM/{name}" for name in guess_hub_names(path))
        raise InputError(
            f"{key}: {path} is a {trainer} checkpoint, whose layers are not diffusers'. For CogVideoX, name its "
            f"diffusers equivalent: {equivalents}."
        )

    def comfyui_name(self, layer: str) -> str:
        """Translate a layer's name. "transformer_blocks.0.attn1.to_q" gives "diffusion_model.blocks.0.q"."""
        for pattern, replacement in _COMFYUI_NAMES.items():
            layer = re.sub(pattern, replacement, layer)
        return super().comfyui_name(layer)


SPEC = CogVideoXSpec()
