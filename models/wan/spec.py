"""Wan 2.1's presets, sizes and frame rules."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..diffusers_spec import ANY_SIZE, FLOW_KEYS, DiffusersSpec, toy_t5

_14B = {"_class_name": "WanTransformer3DModel"}
#: The words in a layer's name that Wan's own code, and ComfyUI with it, has others for.
_ORIGINAL_NAMES = {
    r"\battn1\b": "self_attn",
    r"\battn2\b": "cross_attn",
    r"to_([qkv])$": r"\1",
    r"to_out\.0$": "o",
    r"net\.(\d)(\.proj)?$": r"\1",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
}


class WanSpec(DiffusersSpec):
    name = "wan"
    runtime = f"{__package__}.family:WanFamily"
    model_types = ("WanTransformer3DModel",)
    vae_class = "AutoencoderKLWan"
    text_encoders: Mapping[str, TextEncoder] = {"text_encoder": TextEncoder("UMT5EncoderModel", "tokenizer", True)}
    presets: Mapping[str, Config] = {
        "wan2.1-t2v-1.3b": _14B | {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
        "wan2.1-t2v-14b": _14B,
    }
    published: Mapping[str, str] = {
        f"Wan-AI/Wan2.1-T2V-{size}-Diffusers": f"wan2.1-t2v-{size.lower()}" for size in ("1.3B", "14B")
    }
    name_patterns: Mapping[str, str | None] = {
        "i2v|flf2v|s2v|vace|animate|fun.*(inp|control)": None,
        r"(?<!\d)14b": "wan2.1-t2v-14b",
        r"1[._]3b": "wan2.1-t2v-1.3b",
        ANY_SIZE: None,
    }
    caption_version = 2  # Those of version 1 were cleaned only where ftfy happened to be installed.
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
    counts: ClassVar[Collection[str]] = (
        *("num_layers", "num_attention_heads", "attention_head_dim", "ffn_dim", "in_channels", "out_channels"),
        *("text_dim", "freq_dim", "rope_max_seq_len"),
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        return {VAE: {"z_dim": 16}, SCHEDULER: {"_class_name": "UniPCMultistepScheduler", **flow}}

    def merge(self, base: Config, overrides: Config) -> Config:
        config = super().merge(base, overrides)
        takes_image = config["in_channels"] != config["out_channels"] or config["image_dim"]
        if takes_image or config["added_kv_proj_dim"] or config[VAE].get("patch_size"):
            raise InputError("of Wan's models, only those of version 2.1 for text-to-video are supported.")
        if config["patch_size"] != [1, 2, 2] or config["attention_head_dim"] % 2:
            raise InputError("the model's patch_size must be [1, 2, 2], and its attention_head_dim even.")
        return config

    def sizes(self, config: Config) -> ModelSizes:
        split = {"attention heads": config["num_attention_heads"], "feed-forward units": config["ffn_dim"]}
        width = config["num_attention_heads"] * config["attention_head_dim"]
        return ModelSizes(config["num_layers"], width, split, diffusion=self.rules(config))

    def rules(self, config: Config) -> DiffusionRules:
        return DiffusionRules(
            native=Shape(81, 480, 832),
            fps=16,
            guidance_scale=5.0,
            caption_tokens=512,
            compression=8,
            patch=2,
            frame_step=4,
            channels=config["in_channels"],
            text_width=config["text_dim"],
            objective_keys=FLOW_KEYS,
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        sizes = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": 8, "ffn_dim": 16 * heads}
        return sizes | {"text_dim": 64, "text_encoder": toy_t5(64), VAE: {"base_dim": 4, "num_res_blocks": 1}}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        if shapes.get("patch_embedding.weight", ())[1:] != (16, 1, 2, 2):
            return None
        by_width = dict(zip((1536, 5120), self.presets.values(), strict=True))
        return by_width.get(shapes.get("blocks.0.attn1.to_q.weight", (0,))[0])

    def refuse_foreign(self, key: str, path: Path, names: Collection[str]) -> None:
        is_hub = not path.is_absolute()
        if (path / "transformer_2").is_dir() or (is_hub and path.name.startswith("Wan2.2")):
            raise InputError(f"{key}: {path} is Wan 2.2. Only version 2.1 is supported.")
        is_original = is_hub and path.name.startswith("Wan2.1") and not path.name.endswith("Diffusers")
        if is_original or (path / "Wan2.1_VAE.pth").exists() or any(".self_attn.norm_q." in name for name in names):
            raise InputError(f"{key}: {path} is in Wan's own format. Name {' or '.join(self.published)}.")

    def comfyui_name(self, layer: str) -> str:
        for pattern, original in _ORIGINAL_NAMES.items():
            layer = re.sub(pattern, original, layer)
        return super().comfyui_name(layer)


SPEC = WanSpec()
