"""FLUX.1's presets, sizes and image rules."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..diffusers_spec import (
    ANY_SIZE,
    FLOW_KEYS,
    FLUX_VAE,
    TOY_VAE,
    DiffusersSpec,
    require_rotary_axes,
    toy_blocks,
    toy_clip,
    toy_t5,
)

_SCHNELL = {"_class_name": "FluxTransformer2DModel"}


class FluxSpec(DiffusersSpec):
    name = "flux"
    runtime = f"{__package__}.family:FluxFamily"
    model_types = ("FluxTransformer2DModel",)
    vae_class = "AutoencoderKL"
    text_encoders: Mapping[str, TextEncoder] = {
        "text_encoder": TextEncoder("CLIPTextModel", "tokenizer"),
        "text_encoder_2": TextEncoder("T5EncoderModel", "tokenizer_2", is_large=True),
    }
    presets: Mapping[str, Config] = {"flux.1-dev": _SCHNELL | {"guidance_embeds": True}, "flux.1-schnell": _SCHNELL}
    published: Mapping[str, str] = {f"black-forest-labs/FLUX.1-{kind}": f"flux.1-{kind}" for kind in ("dev", "schnell")}
    name_patterns: Mapping[str, str | None] = {
        r"flux[-_. ]?2(?!\d)|flux.*(fill|canny|depth)": None,
        "schnell": "flux.1-schnell",
        r"(?<!\d)12b": "flux.1-dev",
        f"flux.*{ANY_SIZE}": None,
    }
    defaults: ClassVar[Config] = {
        "num_layers": 19,
        "num_single_layers": 38,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "patch_size": 1,
        "in_channels": 64,
        "out_channels": None,
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
        "guidance_embeds": False,
    }
    counts: ClassVar[Collection[str]] = (
        *("num_layers", "num_single_layers", "num_attention_heads", "attention_head_dim", "in_channels"),
        *("joint_attention_dim", "pooled_projection_dim"),
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        is_dev = config["guidance_embeds"]
        shift = {"shift": 3.0 if is_dev else 1.0, "use_dynamic_shifting": is_dev}
        return {VAE: FLUX_VAE, SCHEDULER: {"_class_name": "FlowMatchEulerDiscreteScheduler", **shift}}

    def merge(self, base: Config, overrides: Config) -> Config:
        config = super().merge(base, overrides)
        require_rotary_axes(config)
        channels = config["in_channels"]
        if channels % 4 or config["patch_size"] != 1 or config.get("out_channels") not in (None, channels):
            raise InputError(
                "the model must take and make 2x2 patches of latents alone: in_channels a multiple of 4, out_channels "
                "the same, and patch_size 1. Those for filling and control are not supported."
            )
        return config

    def sizes(self, config: Config) -> ModelSizes:
        heads, layers = config["num_attention_heads"], config["num_layers"] + config["num_single_layers"]
        width = heads * config["attention_head_dim"]
        return ModelSizes(layers, width, {"attention heads": heads}, diffusion=self.rules(config))

    def rules(self, config: Config) -> DiffusionRules:
        is_dev = config["guidance_embeds"]
        return DiffusionRules(
            native=Shape(1, 1024, 1024),
            fps=1,
            guidance_scale=3.5 if is_dev else 1.0,
            steps=28 if is_dev else 4,
            caption_tokens=512 if is_dev else 256,
            compression=self.compression(config),
            patch=2,
            channels=config["in_channels"] // 4,
            text_width=config["joint_attention_dim"],
            objective_keys=FLOW_KEYS,
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        return {**toy_transformer(layers, heads), "guidance_embeds": config.get("guidance_embeds", True), VAE: TOY_VAE}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        if shapes.get("single_transformer_blocks.0.proj_out.weight") != (3072, 5 * 3072):
            return None
        has_guidance = "time_text_embed.guidance_embedder.linear_1.weight" in shapes
        return self.presets["flux.1-dev" if has_guidance else "flux.1-schnell"]

    def comfyui_name(self, layer: str) -> str:
        """It knows Flux's layers by diffusers' names too, but only under diffusers' prefix."""
        return f"transformer.{layer}"


def toy_transformer(layers: int, heads: int) -> Config:
    """With its text encoders."""
    return {
        **toy_blocks(layers, heads),
        "joint_attention_dim": 64,
        "pooled_projection_dim": 64,
        "text_encoder": toy_clip(),
        "text_encoder_2": toy_t5(64),
    }


SPEC = FluxSpec()
