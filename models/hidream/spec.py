"""HiDream-I1's preset, config checks and image shapes. This module imports neither torch nor diffusers."""

import math
from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..config_values import require_rotary_axes, require_whole_numbers
from ..diffusers_spec import FLOW_OBJECTIVE_KEYS, FLUX_VAE, DiffusersSpec
from ..layer_lists import fit_to_depth
from ..toy_configs import TOY_TEXT_ENCODER, TOY_VAE, toy_blocks, toy_clip, toy_t5

# The components that are the four text encoders.
FIRST_CLIP = "text_encoder"
SECOND_CLIP = "text_encoder_2"
T5 = "text_encoder_3"
LLAMA = "text_encoder_4"

_PUBLISHED_LLAMA_DEPTH = 32
_FEED_FORWARD_MULTIPLE = 256
_TOY_LLAMA_DEPTH = 3


def _compute_swiglu_width(nominal_units: int) -> int:
    """Return the width of a stock SwiGLU layer, which is two thirds of the nominal one, rounded up."""
    units = int(2 * nominal_units / 3)
    return _FEED_FORWARD_MULTIPLE * math.ceil(units / _FEED_FORWARD_MULTIPLE)


class HiDreamSpec(DiffusersSpec):
    """HiDream-I1, an image model with a mixture of experts and four text encoders."""

    name = "hidream"
    runtime = f"{__package__}.family:HiDreamFamily"
    model_types = ("HiDreamImageTransformer2DModel",)
    vae_class = "AutoencoderKL"
    text_encoders: Mapping[str, TextEncoder] = {
        FIRST_CLIP: TextEncoder("CLIPTextModelWithProjection", "tokenizer", is_pooled=True),
        SECOND_CLIP: TextEncoder("CLIPTextModelWithProjection", "tokenizer_2", is_pooled=True),
        T5: TextEncoder("T5EncoderModel", "tokenizer_3"),
        LLAMA: TextEncoder("LlamaForCausalLM", "tokenizer_4", is_large=True, length_key="llama_tokens"),
    }
    presets: Mapping[str, Config] = {"hidream-i1": {"_class_name": model_types[0]}}
    published: Mapping[str, str] = {f"HiDream-ai/HiDream-I1-{kind}": "hidream-i1" for kind in ("Full", "Dev", "Fast")}
    # These are the published model's values, because the stock class's own defaults do not build a model.
    defaults: ClassVar[Config] = {
        "num_layers": 16,
        "num_single_layers": 32,
        "num_attention_heads": 20,
        "attention_head_dim": 128,
        "patch_size": 2,
        "in_channels": 16,
        "out_channels": None,
        "max_resolution": [128, 128],
        "caption_channels": [4096, 4096],
        "text_emb_dim": 2048,
        "llama_layers": None,
        "num_routed_experts": 4,
        "num_activated_experts": 2,
        "axes_dims_rope": [64, 32, 32],
        "force_inference_output": False,
    }
    #: The arguments that must be positive integers.
    counts: ClassVar[Collection[str]] = (
        "num_layers",
        "num_single_layers",
        "num_attention_heads",
        "attention_head_dim",
        "patch_size",
        "in_channels",
        "out_channels",
        "text_emb_dim",
        "num_routed_experts",
        "num_activated_experts",
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        """Return the published configs of the VAE and the scheduler, for a source that has none."""
        return {VAE: FLUX_VAE, SCHEDULER: {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}}

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, fit `llama_layers` to the number of blocks, and check the lists in the config."""
        config = dict(super().merge(base, overrides))
        if config["out_channels"] not in (None, config["in_channels"]):
            raise InputError("the model's out_channels must be its in_channels.")
        config["out_channels"] = config["in_channels"]

        # `llama_layers` says which layer of Llama each block reads, so it must follow a change of depth.
        blocks = config["num_layers"] + config["num_single_layers"]
        if "llama_layers" not in overrides:
            llama_layers = config["llama_layers"] or range(_PUBLISHED_LLAMA_DEPTH)
            config["llama_layers"] = fit_to_depth(llama_layers, blocks)
        require_whole_numbers(config, "llama_layers", blocks)
        require_whole_numbers(config, "caption_channels", 2)
        require_whole_numbers(config, "max_resolution", 2)
        require_rotary_axes(config)

        # With this option on, the routed experts and their gate would silently get no gradients.
        return config | {"force_inference_output": False}

    def sizes(self, config: Config) -> ModelSizes:
        width = config["num_attention_heads"] * config["attention_head_dim"]
        feed_forward_widths = {
            "feed-forward units": _compute_swiglu_width(4 * width),
            "shared feed-forward units": _compute_swiglu_width(2 * width),
        }
        return ModelSizes(
            layers=config["num_layers"] + config["num_single_layers"],
            width=width,
            split_by_tp={"attention heads": config["num_attention_heads"], **feed_forward_widths},
            diffusion=self.rules(config),
            row_parallel_inputs={"attention channels": width, **feed_forward_widths},
        )

    def rules(self, config: Config) -> DiffusionRules:
        """Return the shapes that the model takes, and its defaults for generation."""
        compression = self.compression(config)
        latent_height, latent_width = config["max_resolution"]
        t5_width, llama_width = config["caption_channels"]
        llama_depth = max(config["llama_layers"]) + 1
        return DiffusionRules(
            native=Shape(frames=1, height=latent_height * compression, width=latent_width * compression),
            fps=1,
            guidance_scale=5.0,
            caption_tokens=128,
            compression=compression,
            patch=config["patch_size"],
            channels=config["in_channels"],
            text_width=t5_width + llama_width * llama_depth,
            objective_keys=FLOW_OBJECTIVE_KEYS,
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        return {
            **toy_blocks(layers, heads),
            "max_resolution": [6, 6],
            "text_emb_dim": 24,
            "caption_channels": [32, 64],
            "llama_layers": fit_to_depth(range(_TOY_LLAMA_DEPTH), layers),
            FIRST_CLIP: {**toy_clip(), "projection_dim": 8},
            SECOND_CLIP: {**toy_clip(), "projection_dim": 16},
            T5: toy_t5(32),
            LLAMA: TOY_TEXT_ENCODER | {"num_hidden_layers": _TOY_LLAMA_DEPTH},
            VAE: TOY_VAE,
        }

    def with_layers(self, config: Config, layers: int) -> Config:
        return {**super().with_layers(config, layers), "llama_layers": config["llama_layers"][:layers]}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """Return the preset if a weight file's tensors include HiDream's expert router, and otherwise None."""
        if "double_stream_blocks.0.block.ff_i.gate.weight" not in shapes:
            return None
        return self.presets["hidream-i1"]


SPEC = HiDreamSpec()
