"""FLUX.1's presets, config checks and image shapes. This module imports neither torch nor diffusers."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..config_values import require_rotary_axes
from ..diffusers_spec import FLOW_OBJECTIVE_KEYS, FLUX_VAE, PARAMETER_COUNT_PATTERN, DiffusersSpec
from ..toy_configs import TOY_VAE, toy_blocks, toy_clip, toy_t5

# The components that are the two text encoders.
CLIP = "text_encoder"
T5 = "text_encoder_2"
#: The pipeline packs 2x2 latents into each token. The transformer's own `patch_size` is therefore 1.
PATCH_SIDE = 2
LATENTS_PER_PATCH = PATCH_SIDE**2

#: The stock class's defaults are the sizes of the published models.
_SCHNELL = {"_class_name": "FluxTransformer2DModel"}
_DEV = _SCHNELL | {"guidance_embeds": True}
_PUBLISHED_WIDTH = 3072


class FluxSpec(DiffusersSpec):
    """FLUX.1 dev, which has guidance distilled into it, and FLUX.1 schnell."""

    name = "flux"
    runtime = f"{__package__}.family:FluxFamily"
    model_types = ("FluxTransformer2DModel",)
    vae_class = "AutoencoderKL"
    text_encoders: Mapping[str, TextEncoder] = {
        CLIP: TextEncoder("CLIPTextModel", "tokenizer", is_pooled=True),
        T5: TextEncoder("T5EncoderModel", "tokenizer_2", is_large=True),
    }
    presets: Mapping[str, Config] = {"flux.1-dev": _DEV, "flux.1-schnell": _SCHNELL}
    published: Mapping[str, str] = {
        "black-forest-labs/FLUX.1-dev": "flux.1-dev",
        "black-forest-labs/FLUX.1-schnell": "flux.1-schnell",
    }
    # If a model's files are absent, the first pattern that matches its name picks the preset. None means no preset.
    name_patterns: Mapping[str, str | None] = {
        # FLUX.2 and the Fill, Canny and Depth variants are other architectures.
        r"flux[-_. ]?2(?!\d)|flux.*(fill|canny|depth)": None,
        "schnell": "flux.1-schnell",
        # FLUX.1 has 12 billion parameters, so a Flux of any other stated size has no preset.
        r"(?<!\d)12b": "flux.1-dev",
        f"flux.*{PARAMETER_COUNT_PATTERN}": None,
    }
    #: Every argument of diffusers' transformer, with its default.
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
    #: The arguments that must be positive integers.
    counts: ClassVar[Collection[str]] = (
        "num_layers",
        "num_single_layers",
        "num_attention_heads",
        "attention_head_dim",
        "in_channels",
        "joint_attention_dim",
        "pooled_projection_dim",
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """Return the published configs of the VAE and the scheduler, for a source that has none."""
        is_dev = config["guidance_embeds"]
        scheduler = {
            "_class_name": "FlowMatchEulerDiscreteScheduler",
            "shift": 3.0 if is_dev else 1.0,
            "use_dynamic_shifting": is_dev,
        }
        return {VAE: FLUX_VAE, SCHEDULER: scheduler}

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, check the rotary axes, and refuse variants with extra input channels, such as Fill."""
        config = super().merge(base, overrides)
        require_rotary_axes(config)
        channels = config["in_channels"]
        output_matches_input = config.get("out_channels") in (None, channels)
        if channels % LATENTS_PER_PATCH or config["patch_size"] != 1 or not output_matches_input:
            raise InputError(
                "the model must take and make 2x2 patches of latents alone: in_channels a multiple of 4, out_channels "
                "the same, and patch_size 1. Those for filling and control are not supported."
            )
        return config

    def sizes(self, config: Config) -> ModelSizes:
        heads = config["num_attention_heads"]
        return ModelSizes(
            layers=config["num_layers"] + config["num_single_layers"],
            width=heads * config["attention_head_dim"],
            split_by_tp={"attention heads": heads},
            diffusion=self.rules(config),
            row_parallel_inputs={"attention channels": heads * config["attention_head_dim"]},
        )

    def rules(self, config: Config) -> DiffusionRules:
        """Return the shapes that the model takes, and its defaults for generation."""
        is_dev = config["guidance_embeds"]
        return DiffusionRules(
            native=Shape(frames=1, height=1024, width=1024),
            fps=1,
            guidance_scale=3.5 if is_dev else 1.0,
            steps=28 if is_dev else 4,
            caption_tokens=512 if is_dev else 256,
            compression=self.compression(config),
            patch=PATCH_SIDE,
            channels=config["in_channels"] // LATENTS_PER_PATCH,
            text_width=config["joint_attention_dim"],
            objective_keys=FLOW_OBJECTIVE_KEYS,
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        has_guidance = config.get("guidance_embeds", True)
        return {**toy_transformer(layers, heads), "guidance_embeds": has_guidance, VAE: TOY_VAE}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """Return the preset that a weight file's tensor names and shapes match, or None if it is not FLUX.1."""
        if not has_single_blocks(shapes, width=_PUBLISHED_WIDTH):
            return None
        if "time_text_embed.guidance_embedder.linear_1.weight" in shapes:
            return _DEV
        return _SCHNELL

    def comfyui_name(self, layer: str) -> str:
        """Return diffusers' own name with diffusers' prefix, which ComfyUI accepts for Flux."""
        return f"transformer.{layer}"


def has_single_blocks(shapes: Mapping[str, tuple[int, ...]], width: int, prefix: str = "") -> bool:
    """Return whether a file's tensors include Flux's single blocks at this width, which tells the models apart."""
    # The output layer takes one width of features from attention, and four from the MLP.
    return shapes.get(f"{prefix}single_transformer_blocks.0.proj_out.weight") == (width, 5 * width)


def toy_transformer(layers: int, heads: int) -> Config:
    """Return the config of a toy Flux transformer, with those of its text encoders."""
    return {
        **toy_blocks(layers, heads),
        "joint_attention_dim": 64,
        "pooled_projection_dim": 64,
        CLIP: toy_clip(),
        T5: toy_t5(64),
    }


SPEC = FluxSpec()
