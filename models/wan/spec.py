"""Wan 2.1's presets, config checks and video shapes, and its layer names in ComfyUI. This module imports no torch."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..diffusers_spec import FLOW_OBJECTIVE_KEYS, PARAMETER_COUNT_PATTERN, DiffusersSpec
from ..toy_configs import toy_t5

#: A patch's frames, height and width, in latents.
PATCH_SIZE = (1, 2, 2)
_LATENT_CHANNELS = 16

#: The stock class's defaults are the sizes of the 14B model.
_14B = {"_class_name": "WanTransformer3DModel"}
_PRESET_BY_WIDTH = {1536: "wan2.1-t2v-1.3b", 5120: "wan2.1-t2v-14b"}
#: Regular-expression substitutions that turn diffusers' name for a layer into that of Wan's own code and ComfyUI.
_ORIGINAL_NAMES = {
    r"\battn1\b": "self_attn",
    r"\battn2\b": "cross_attn",
    r"to_([qkv])$": r"\1",  # to_q -> q
    r"to_out\.0$": "o",
    r"net\.(\d)(\.proj)?$": r"\1",  # ffn.net.0.proj -> ffn.0
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
}


class WanSpec(DiffusersSpec):
    """Wan 2.1, from text to video."""

    name = "wan"
    runtime = f"{__package__}.family:WanFamily"
    model_types = ("WanTransformer3DModel",)
    vae_class = "AutoencoderKLWan"
    text_encoders: Mapping[str, TextEncoder] = {
        "text_encoder": TextEncoder("UMT5EncoderModel", "tokenizer", is_large=True)
    }
    presets: Mapping[str, Config] = {
        "wan2.1-t2v-1.3b": _14B | {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
        "wan2.1-t2v-14b": _14B,
    }
    published: Mapping[str, str] = {
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": "wan2.1-t2v-1.3b",
        "Wan-AI/Wan2.1-T2V-14B-Diffusers": "wan2.1-t2v-14b",
    }
    # If a model's files are absent, the first pattern that matches its name picks the preset. None means no preset.
    name_patterns: Mapping[str, str | None] = {
        # Variants that take images, audio or control signals are not supported.
        "i2v|flf2v|s2v|vace|animate|fun.*(inp|control)": None,
        r"(?<!\d)14b": "wan2.1-t2v-14b",
        r"1[._]3b": "wan2.1-t2v-1.3b",
        PARAMETER_COUNT_PATTERN: None,
    }
    # This invalidates cached captions of version 1, which were cleaned only if ftfy happened to be installed.
    caption_version = 2
    #: Every argument of diffusers' transformer, with its default.
    defaults: ClassVar[Config] = {
        "num_layers": 40,
        "num_attention_heads": 40,
        "attention_head_dim": 128,
        "ffn_dim": 13824,
        "patch_size": [1, 2, 2],
        "in_channels": 16,
        "out_channels": 16,
        "text_dim": 4096,
        "freq_dim": 256,
        "cross_attn_norm": True,
        "qk_norm": "rms_norm_across_heads",
        "eps": 1e-6,
        "rope_max_seq_len": 1024,
        "image_dim": None,
        "added_kv_proj_dim": None,
        "pos_embed_seq_len": None,
    }
    #: The arguments that must be positive integers.
    counts: ClassVar[Collection[str]] = (
        "num_layers",
        "num_attention_heads",
        "attention_head_dim",
        "ffn_dim",
        "in_channels",
        "out_channels",
        "text_dim",
        "freq_dim",
        "rope_max_seq_len",
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """Return the published configs of the VAE and the scheduler, for a source that has none."""
        scheduler = {
            "_class_name": "UniPCMultistepScheduler",
            "prediction_type": "flow_prediction",
            "use_flow_sigmas": True,
            "flow_shift": 3.0,
        }
        return {VAE: {"z_dim": _LATENT_CHANNELS}, SCHEDULER: scheduler}

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, and refuse image-to-video models, Wan 2.2's VAE, and unsupported patch or head sizes."""
        config = super().merge(base, overrides)
        has_image_channels = config["in_channels"] != config["out_channels"]
        has_image_attention = config["image_dim"] or config["added_kv_proj_dim"]
        has_vae_of_version_22 = config[VAE].get("patch_size")
        if has_image_channels or has_image_attention or has_vae_of_version_22:
            raise InputError("of Wan's models, only those of version 2.1 for text-to-video are supported.")
        if config["patch_size"] != list(PATCH_SIZE) or config["attention_head_dim"] % 2:
            raise InputError("the model's patch_size must be [1, 2, 2], and its attention_head_dim even.")
        return config

    def sizes(self, config: Config) -> ModelSizes:
        heads = config["num_attention_heads"]
        return ModelSizes(
            layers=config["num_layers"],
            width=heads * config["attention_head_dim"],
            split_by_tp={"attention heads": heads, "feed-forward units": config["ffn_dim"]},
            diffusion=self.rules(config),
            row_parallel_inputs={
                "attention channels": heads * config["attention_head_dim"],
                "feed-forward units": config["ffn_dim"],
            },
        )

    def rules(self, config: Config) -> DiffusionRules:
        """Return the video shapes that the model takes, and its defaults for generation."""
        return DiffusionRules(
            native=Shape(frames=81, height=480, width=832),
            fps=16,
            guidance_scale=5.0,
            caption_tokens=512,
            compression=8,
            patch=2,
            frame_step=4,
            channels=config["in_channels"],
            text_width=config["text_dim"],
            objective_keys=FLOW_OBJECTIVE_KEYS,
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        return {
            "num_layers": layers,
            "num_attention_heads": heads,
            "attention_head_dim": 8,
            "ffn_dim": 16 * heads,
            "text_dim": 64,
            "text_encoder": toy_t5(64),
            VAE: {"base_dim": 4, "num_res_blocks": 1},
        }

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """Return the preset that a weight file's tensor names and shapes match, or None if none does."""
        embedding_shape = shapes.get("patch_embedding.weight", ())
        query_shape = shapes.get("blocks.0.attn1.to_q.weight")
        if embedding_shape[1:] != (_LATENT_CHANNELS, *PATCH_SIZE) or not query_shape:
            return None
        width = query_shape[0]
        if width not in _PRESET_BY_WIDTH:
            return None
        return self.presets[_PRESET_BY_WIDTH[width]]

    def refuse_foreign(self, key: str, path: Path, names: Collection[str]) -> None:
        """Raise InputError if `path` is Wan 2.2, or is in Wan's original format and not in diffusers'.

        `key` is the job key that gave the path, and `names` are the names of the checkpoint's tensors, if known.
        """
        # A local path has been made absolute by now, so a relative one is a name on the hub.
        is_hub_name = not path.is_absolute()
        has_22_name = is_hub_name and path.name.startswith("Wan2.2")
        if has_22_name or (path / "transformer_2").is_dir():
            raise InputError(f"{key}: {path} is Wan 2.2. Only version 2.1 is supported.")

        has_original_name = is_hub_name and path.name.startswith("Wan2.1") and not path.name.endswith("Diffusers")
        has_original_tensors = any(".self_attn.norm_q." in name for name in names)
        if has_original_name or has_original_tensors or (path / "Wan2.1_VAE.pth").exists():
            raise InputError(f"{key}: {path} is in Wan's own format. Name {' or '.join(self.published)}.")

    def comfyui_name(self, layer: str) -> str:
        """Translate a layer's name for ComfyUI: "blocks.0.attn1.to_q" gives "diffusion_model.blocks.0.self_attn.q"."""
        for pattern, original in _ORIGINAL_NAMES.items():
            layer = re.sub(pattern, original, layer)
        return super().comfyui_name(layer)


SPEC = WanSpec()
