"""Pyramid flow's preset, config checks and pyramid sizes. This module imports neither torch nor diffusers.

A frame is denoised in stages, each at a level of the pyramid. Level 0 is the smallest, and the last is the full size.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import TRANSFORMER, VAE, DiffusionRules, Shape
from xbackend.spec.family import Config

from ..flux.spec import LATENTS_PER_PATCH, PATCH_SIDE, FluxSpec, has_single_blocks, toy_transformer

STAGES = 3
#: The VAE makes one latent of this many pixels along each side, and of this many frames after the first.
VAE_COMPRESSION = 8

_PUBLISHED_WIDTH = 1920
#: Keys of the published config that only configure the original trainer's kernels. Overrides of them are ignored.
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
#: Options of the original VAE that our implementation supports only at these published values.
_VAE_FIXED = {
    "encoder_spatial_down_sample": [True, True, True, False],
    "encoder_temporal_down_sample": [True, True, True, False],
    "decoder_spatial_up_sample": [True, True, True, False],
    "decoder_temporal_up_sample": [True, True, True, False],
    "encoder_act_fn": "silu",
    "decoder_act_fn": "silu",
    "interpolate": False,
    "encoder_double_z": True,
    "encoder_in_channels": 3,
    "decoder_out_channels": 3,
    "add_post_quant_conv": True,
}


def compute_level_sizes(height: int, width: int) -> list[tuple[int, int]]:
    """Return the latents' height and width at each level, smallest first, from those at full size."""
    sizes = [(height, width)]
    for _ in range(STAGES - 1):
        height = _halve_to_whole_patches(height)
        width = _halve_to_whole_patches(width)
        sizes.insert(0, (height, width))
    return sizes


def _halve_to_whole_patches(side: int) -> int:
    """Halve a side, and round up to a multiple of the patch side. For example, 10 gives 6."""
    return math.ceil(side / 2 / PATCH_SIDE) * PATCH_SIDE


def choose_history_levels(stage: int, frames: int) -> list[int]:
    """Return the level at which each of the earlier `frames` is shown during a stage, oldest first.

    The newest frame is at the stage's own level. Each one before it is a level lower, down to level 0.

    For example, `choose_history_levels(stage=2, frames=4)` is [0, 0, 1, 2].
    """
    return [max(stage - age, 0) for age in reversed(range(frames))]


@dataclass(frozen=True)
class PyramidRules(DiffusionRules):
    """The rules of a model whose sequence holds frames of several sizes."""

    def tokens(self, shape: Shape) -> int:
        """Count the tokens of the longest sequence, which is the last frame at the last stage with its history."""
        sizes = compute_level_sizes(shape.height // self.compression, shape.width // self.compression)
        last_stage = STAGES - 1
        earlier_frames = self.latent_frames(shape.frames) - 1

        tokens = 0
        for level in (*choose_history_levels(last_stage, earlier_frames), last_stage):
            height, width = sizes[level]
            tokens += height * width // LATENTS_PER_PATCH
        return tokens


class PyramidFlowSpec(FluxSpec):
    """Pyramid flow with the miniFLUX transformer, which is a small Flux."""

    name = "pyramid_flow"
    runtime = f"{__package__}.family:PyramidFlowFamily"
    model_types = ("PyramidFluxTransformer",)
    vae_class = "CausalVideoVAE"
    has_scheduler = False
    folders: Mapping[str, tuple[str, ...]] = {
        TRANSFORMER: ("diffusion_transformer_768p", "diffusion_transformer_384p", "diffusion_transformer_image"),
        VAE: ("causal_video_vae",),
    }
    presets: Mapping[str, Config] = {"pyramid-flow-miniflux": {"_class_name": model_types[0]}}
    published: Mapping[str, str] = {"rain1011/pyramid-flow-miniflux": "pyramid-flow-miniflux"}
    #: Every argument of diffusers' transformer, with its default.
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
        """Return the published VAE's config, for a source that has none."""
        return {VAE: _VAE_SIZES | _VAE_FIXED}

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, and refuse a VAE with options that our implementation does not support."""
        overrides = {key: value for key, value in overrides.items() if key not in _KERNEL_KEYS}
        config = super().merge(base, overrides)
        for key, published in _VAE_FIXED.items():
            if config[VAE].get(key, published) != published:
                raise InputError(f"the VAE's {key} is {config[VAE][key]!r}, but only {published!r} is supported.")
        return config

    def rules(self, config: Config) -> DiffusionRules:
        """Return the shapes that the model takes, its defaults for generation, and the stages to validate."""
        return PyramidRules(
            native=Shape(frames=121, height=768, width=1280),
            fps=24,
            guidance_scale=5.0,
            steps=20,
            caption_tokens=128,
            compression=VAE_COMPRESSION,
            patch=PATCH_SIDE,
            frame_step=VAE_COMPRESSION,
            channels=config["in_channels"] // LATENTS_PER_PATCH,
            text_width=config["joint_attention_dim"],
            objective_keys=("caption_dropout", "dropped_caption"),
            separately_evaluated_parts=tuple(f"stage_{stage}" for stage in range(STAGES)),
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        vae: dict[str, object] = {}
        for half in ("encoder", "decoder"):
            vae[f"{half}_block_out_channels"] = [8] * 4
            vae[f"{half}_layers_per_block"] = [1] * 4
            vae[f"{half}_norm_num_groups"] = 2
        return {**toy_transformer(layers, heads), VAE: vae}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """Return the preset if a weight file's tensor names and shapes match miniFLUX, and otherwise None."""
        # Upstream's trainer saves the transformer under the prefix `dit`.
        for prefix in ("", "dit."):
            if has_single_blocks(shapes, width=_PUBLISHED_WIDTH, prefix=prefix):
                return self.presets["pyramid-flow-miniflux"]
        return None

    def comfyui_name(self, layer: str) -> str:
        raise InputError("ComfyUI has no form for pyramid flow's adapters. Use diffusers' form, or --merge.")


SPEC = PyramidFlowSpec()
