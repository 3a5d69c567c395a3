"""Pyramid flow's preset, folder layout and frame rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import TRANSFORMER, VAE, DiffusionRules, Shape
from xbackend.spec.family import Config

from ..flux.spec import FluxSpec, toy_transformer

STAGES = 3
#: Keys of the published config that only choose among upstream's kernels.
_KERNEL_KEYS = ("use_flash_attn", "use_gradient_checkpointing", "gradient_checkpointing_ratio")
_VAE_SIZES = {
    "encoder_block_out_channels": [128, 256, 512, 512],
    "decoder_block_out_channels": [128, 256, 512, 512],
    "encoder_layers_per_block": [2] * 4,
    "decoder_layers_per_block": [3] * 4,
    "encoder_norm_num_groups": 32,
    "decoder_norm_num_groups": 32,
    "encoder_out_channels": 16,
    "decoder_in_channels": 16,
}
#: Upstream's options that our VAE has one value of, the published one.
_VAE_FIXED = {
    **{f"encoder_{axis}_down_sample": [True, True, True, False] for axis in ("spatial", "temporal")},
    **{f"decoder_{axis}_up_sample": [True, True, True, False] for axis in ("spatial", "temporal")},
    **{f"{half}_act_fn": "silu" for half in ("encoder", "decoder")},
    "interpolate": False,
    "encoder_double_z": True,
    "encoder_in_channels": 3,
    "decoder_out_channels": 3,
    "add_post_quant_conv": True,
}


def level_sizes(height: int, width: int) -> list[tuple[int, int]]:
    """The latents' sides at each stage. Each half is rounded up to whole patches."""
    sizes = [(height, width)]
    while len(sizes) < STAGES:
        sizes.insert(0, (-(-sizes[0][0] // 4) * 2, -(-sizes[0][1] // 4) * 2))
    return sizes


def history_levels(stage: int, frames: int) -> list[int]:
    """Oldest first. The newest frame is at the stage's own level, and each before it one lower."""
    return [max(stage - age, 0) for age in reversed(range(frames))]


@dataclass(frozen=True)
class PyramidRules(DiffusionRules):
    def tokens(self, shape: Shape) -> int:
        """Of the longest sequence: the last frame at the last stage, with its history."""
        sizes = level_sizes(shape.height // self.compression, shape.width // self.compression)
        levels = [*history_levels(STAGES - 1, self.latent_frames(shape.frames) - 1), STAGES - 1]
        return sum(sizes[level][0] * sizes[level][1] // 4 for level in levels)


class PyramidFlowSpec(FluxSpec):
    name = "pyramid_flow"
    runtime = f"{__package__}.family:PyramidFlowFamily"
    model_types = ("PyramidFluxTransformer",)
    vae_class = "CausalVideoVAE"
    has_scheduler = False
    folders: Mapping[str, tuple[str, ...]] = {
        TRANSFORMER: tuple(f"diffusion_transformer_{kind}" for kind in ("768p", "384p", "image")),
        VAE: ("causal_video_vae",),
    }
    presets: Mapping[str, Config] = {"pyramid-flow-miniflux": {"_class_name": model_types[0]}}
    published: Mapping[str, str] = {"rain1011/pyramid-flow-miniflux": "pyramid-flow-miniflux"}
    defaults: ClassVar[Config] = {
        "num_layers": 8,
        "num_single_layers": 16,
        "num_attention_heads": 30,
        "attention_head_dim": 64,
        "axes_dims_rope": [16, 24, 24],
        "patch_size": 1,
        "in_channels": 64,
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
        "use_temporal_causal": True,
        "interp_condition_pos": True,
    }

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        return {VAE: _VAE_SIZES | _VAE_FIXED}

    def merge(self, base: Config, overrides: Config) -> Config:
        config = super().merge(base, {key: value for key, value in overrides.items() if key not in _KERNEL_KEYS})
        for key, published in _VAE_FIXED.items():
            if config[VAE].get(key, published) != published:
                raise InputError(f"the VAE's {key} is {config[VAE][key]!r}, but only {published!r} is supported.")
        return config

    def rules(self, config: Config) -> DiffusionRules:
        return PyramidRules(
            native=Shape(121, 768, 1280),
            fps=24,
            guidance_scale=5.0,
            steps=20,
            caption_tokens=128,
            compression=8,
            patch=2,
            frame_step=8,
            channels=config["in_channels"] // 4,
            text_width=config["joint_attention_dim"],
            objective_keys=("caption_dropout", "dropped_caption"),
            evaluated_apart=tuple(f"stage_{stage}" for stage in range(STAGES)),
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        sizes = {"block_out_channels": [8] * 4, "layers_per_block": [1] * 4, "norm_num_groups": 2}
        vae = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in sizes.items()}
        return {**toy_transformer(layers, heads), VAE: vae}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        found = (shapes.get(f"{prefix}single_transformer_blocks.0.proj_out.weight") for prefix in ("", "dit."))
        return self.presets["pyramid-flow-miniflux"] if (1920, 5 * 1920) in found else None

    def comfyui_name(self, layer: str) -> str:
        raise InputError("ComfyUI has no form for pyramid flow's adapters. Use diffusers' form, or --merge.")


SPEC = PyramidFlowSpec()
