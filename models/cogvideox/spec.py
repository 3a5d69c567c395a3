"""CogVideoX's presets, sizes and frame rules."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, TOY_CAPTION_TOKENS, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..diffusers_spec import ANY_SIZE, FLOW_KEYS, TOY_VAE, DiffusersSpec, toy_t5
from .foreign import foreign_format

_2B = {"_class_name": "CogVideoXTransformer3DModel"}
_5B = _2B | {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True}
_V15 = _5B | {"patch_size_t": 2, "patch_bias": False, "sample_height": 96, "sample_width": 170, "sample_frames": 81}
_HUB_NAMES = {
    "cogvideox1.5-5b": "CogVideoX1.5-5B",
    "cogvideox1.5-5b-i2v": "CogVideoX1.5-5B-I2V",
    "cogvideox-2b": "CogVideoX-2b",
    "cogvideox-5b": "CogVideoX-5b",
    "cogvideox-5b-i2v": "CogVideoX-5b-I2V",
}
_VERSION_15 = r"(?<!\d)1[._-]5(?![b\d])"
#: The words in a layer's name that ComfyUI has others for.
_COMFYUI_NAMES = {
    r"^transformer_blocks\b": "blocks",
    r"attn1\.to_([qkv])$": r"\1",
    r"attn1\.to_out\.0$": "attn_out",
    r"ff\.net\.0\.proj$": "ff_proj",
    r"ff\.net\.2$": "ff_out",
    r"^(time|ofs)_embedding\.": r"\1_embedding_",
}
_OBJECTIVE = (*FLOW_KEYS, "snr_gamma", "noise_offset")
_KEPT_IN_TOY = ("in_channels", "out_channels", "patch_size_t", "patch_bias", "use_rotary_positional_embeddings")


def _has_only_bounds(config: Config) -> bool:
    """In version 1.5, `sample_width` and `sample_height` say how long the rotary table is, and move no position."""
    return bool(config["patch_size_t"]) and not config["use_learned_positional_embeddings"]


class CogVideoXSpec(DiffusersSpec):
    name = "cogvideox"
    runtime = f"{__package__}.family:CogVideoXFamily"
    model_types = ("CogVideoXTransformer3DModel",)
    vae_class = "AutoencoderKLCogVideoX"
    text_encoders: Mapping[str, TextEncoder] = {"text_encoder": TextEncoder("T5EncoderModel", "tokenizer", True)}
    presets: Mapping[str, Config] = {
        "cogvideox1.5-5b": _V15,
        "cogvideox1.5-5b-i2v": _V15 | {"in_channels": 32, "ofs_embed_dim": 512},
        "cogvideox-2b": _2B,
        "cogvideox-5b": _5B,
        "cogvideox-5b-i2v": _5B | {"in_channels": 32, "use_learned_positional_embeddings": True},
    }
    published: Mapping[str, str] = {
        f"{owner}/{name}": preset for preset, name in _HUB_NAMES.items() for owner in ("THUDM", "zai-org")
    }
    name_patterns: Mapping[str, str | None] = {
        f"{_VERSION_15}.*i2v|i2v.*{_VERSION_15}": "cogvideox1.5-5b-i2v",
        _VERSION_15: "cogvideox1.5-5b",
        "i2v": "cogvideox-5b-i2v",
        r"(?<!\d)5b": "cogvideox-5b",
        r"(?<![a-z0-9])x?2b(?![a-z0-9])|cogvideox2b": "cogvideox-2b",
        ANY_SIZE: None,
    }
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
    counts: ClassVar[Collection[str]] = (
        *("num_layers", "num_attention_heads", "attention_head_dim", "in_channels", "out_channels", "time_embed_dim"),
        *("ofs_embed_dim", "text_embed_dim", "sample_width", "sample_height", "sample_frames", "max_text_seq_length"),
        *("patch_size", "patch_size_t", "temporal_compression_ratio"),
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        is_2b = not config["use_rotary_positional_embeddings"]
        return {
            VAE: {"scaling_factor": 1.15258426 if is_2b else 0.7, "invert_scale_latents": bool(config["patch_size_t"])},
            # The class's defaults are no published model's.
            SCHEDULER: {
                "_class_name": "CogVideoXDDIMScheduler",
                "prediction_type": "v_prediction",
                "clip_sample": False,
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
                "snr_shift_scale": 1.0 + 2 * is_2b,
            },
        }

    def merge(self, base: Config, overrides: Config) -> Config:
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
        width = heads * config["attention_head_dim"]
        return ModelSizes(config["num_layers"], width, {"attention heads": heads}, diffusion=self.rules(config))

    def rules(self, config: Config) -> DiffusionRules:
        scale, needs_image = self.compression(config), config["in_channels"] > config["out_channels"]
        native = Shape(config["sample_frames"], config["sample_height"] * scale, config["sample_width"] * scale)
        bounds = (native.width, native.height) if config["patch_size_t"] else None
        if config["patch_size_t"] and native.height * native.width > 768 * 1360:
            native = Shape(81, 768, 1360)  # Here the config gives only the bounds of the rotary table.
        return DiffusionRules(
            native=native,
            fps=16 if config["patch_size_t"] else 8,
            guidance_scale=6.0,
            caption_tokens=config["max_text_seq_length"],
            compression=scale,
            patch=config["patch_size"],
            frame_step=config["temporal_compression_ratio"],
            frame_patch=config["patch_size_t"] or 1,
            needs_image=needs_image,
            size_is_fixed=config["use_learned_positional_embeddings"],
            stock_bounds=bounds,
            channels=config["out_channels"],
            text_width=config["text_embed_dim"],
            objective_keys=(*_OBJECTIVE, *("image_dropout", "image_noise_draws") * needs_image),
        )

    def config_for_size(self, config: Config, width: int, height: int) -> Config:
        if not _has_only_bounds(config):
            return {}
        scale = self.compression(config)
        needed = {"sample_width": width // scale, "sample_height": height // scale}
        return {key: side for key, side in needed.items() if side > config[key]}

    def base_identity(self, config: Config) -> Config:
        bounds = ("sample_width", "sample_height") if _has_only_bounds(config) else ()
        return {key: value for key, value in self.identity(config).items() if key not in bounds}

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        # Where the model's files are absent, `config` has only the job's overrides.
        is_whole = "_class_name" in config or self.defaults.keys() <= config.keys()
        config = self.merge(config, {}) if is_whole else self.merge(_V15, config)
        toy = {key: config[key] for key in (*_KEPT_IN_TOY, "use_learned_positional_embeddings", SCHEDULER)} | {
            "num_layers": layers,
            "num_attention_heads": heads,
            "attention_head_dim": 16,
            "time_embed_dim": 32,
            "sample_height": 6,
            "sample_width": 6,
            "sample_frames": 9,
            "max_text_seq_length": TOY_CAPTION_TOKENS,
            "ofs_embed_dim": config["ofs_embed_dim"] and 32,
            "text_embed_dim": 64,
            "text_encoder": toy_t5(64),
            VAE: {**self.usual_parts(config)[VAE], **TOY_VAE, "latent_channels": config["out_channels"]},
        }
        return {key: value for key, value in toy.items() if value is not None}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        if not {"patch_embed.text_proj.weight", "patch_embed.proj.weight", "norm_final.weight"} <= shapes.keys():
            return None
        width, channels, *kernel = shapes["patch_embed.proj.weight"]
        preset = _V15 if not kernel else _2B if width == 1920 else _5B
        return preset | {
            "num_layers": len({name.split(".")[1] for name in shapes if name.startswith("transformer_blocks.")}),
            "num_attention_heads": width // shapes.get("transformer_blocks.0.attn1.norm_q.weight", (64,))[0],
            "attention_head_dim": shapes.get("transformer_blocks.0.attn1.norm_q.weight", (64,))[0],
            "in_channels": channels if kernel else channels // 8,
            "text_embed_dim": shapes["patch_embed.text_proj.weight"][1],
            "time_embed_dim": shapes.get("time_embedding.linear_1.weight", (512,))[0],
            "ofs_embed_dim": shapes.get("ofs_embedding.linear_1.weight", (None,))[0],
            "use_learned_positional_embeddings": "patch_embed.pos_embedding" in shapes,
        }

    def refuse_foreign(self, key: str, path: Path, names: Collection[str]) -> None:
        if trainer := foreign_format(path, names):
            words = str(path).lower()
            hints = [word for word in ("1.5", "i2v", "2b") if word in words.replace("1_5", "1.5")]
            equals = [name for preset, name in _HUB_NAMES.items() if all(word in preset for word in hints)]
            equals = [name for name in equals if "t2v" not in words or "I2V" not in name] or list(_HUB_NAMES.values())
            raise InputError(
                f"{key}: {path} is a {trainer} checkpoint, whose layers are not diffusers'. For CogVideoX, name its "
                f"diffusers equivalent: {' or '.join(f'THUDM/{name}' for name in equals)}."
            )

    def comfyui_name(self, layer: str) -> str:
        for pattern, replacement in _COMFYUI_NAMES.items():
            layer = re.sub(pattern, replacement, layer)
        return super().comfyui_name(layer)


SPEC = CogVideoXSpec()
