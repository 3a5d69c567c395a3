"""HiDream-I1's preset, sizes and image rules."""

import math
from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.diffusion import SCHEDULER, VAE, DiffusionRules, Shape, TextEncoder
from xbackend.spec.family import Config, ModelSizes

from ..diffusers_spec import (
    FLOW_KEYS,
    FLUX_VAE,
    TOY_STACK,
    TOY_VAE,
    DiffusersSpec,
    require_rotary_axes,
    require_whole_numbers,
    toy_blocks,
    toy_clip,
    toy_t5,
)

_LLAMA_LAYERS = 32


def _feed_forward_units(hidden: int) -> int:
    return 256 * math.ceil(int(2 * hidden / 3) / 256)


class HiDreamSpec(DiffusersSpec):
    name = "hidream"
    runtime = f"{__package__}.family:HiDreamFamily"
    model_types = ("HiDreamImageTransformer2DModel",)
    vae_class = "AutoencoderKL"
    text_encoders: Mapping[str, TextEncoder] = {
        "text_encoder": TextEncoder("CLIPTextModelWithProjection", "tokenizer"),
        "text_encoder_2": TextEncoder("CLIPTextModelWithProjection", "tokenizer_2"),
        "text_encoder_3": TextEncoder("T5EncoderModel", "tokenizer_3"),
        "text_encoder_4": TextEncoder("LlamaForCausalLM", "tokenizer_4", is_large=True),
    }
    presets: Mapping[str, Config] = {"hidream-i1": {"_class_name": model_types[0]}}
    published: Mapping[str, str] = {f"HiDream-ai/HiDream-I1-{kind}": "hidream-i1" for kind in ("Full", "Dev", "Fast")}
    # The published model's, since the class's own defaults build none.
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
    counts: ClassVar[Collection[str]] = (
        *("num_layers", "num_single_layers", "num_attention_heads", "attention_head_dim", "patch_size"),
        *("in_channels", "out_channels", "text_emb_dim", "num_routed_experts", "num_activated_experts"),
    )

    def usual_parts(self, config: Config) -> Mapping[str, Config]:
        return {VAE: FLUX_VAE, SCHEDULER: {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}}

    def merge(self, base: Config, overrides: Config) -> Config:
        config = dict(super().merge(base, overrides))
        if config["out_channels"] not in (None, config["in_channels"]):
            raise InputError("the model's out_channels must be its in_channels.")
        config["out_channels"] = config["in_channels"]
        blocks = config["num_layers"] + config["num_single_layers"]
        if "llama_layers" not in overrides:
            states = config["llama_layers"] or list(range(_LLAMA_LAYERS))
            config["llama_layers"] = (states + states[-1:] * blocks)[:blocks]
        require_whole_numbers(config, "llama_layers", blocks)
        require_whole_numbers(config, "caption_channels", 2)
        require_rotary_axes(config)
        # With it, the routed experts and their gate would silently get no gradients.
        return config | {"force_inference_output": False}

    def sizes(self, config: Config) -> ModelSizes:
        width = config["num_attention_heads"] * config["attention_head_dim"]
        split = {
            "attention heads": config["num_attention_heads"],
            "feed-forward units": _feed_forward_units(4 * width),
            "shared feed-forward units": _feed_forward_units(2 * width),
        }
        return ModelSizes(
            config["num_layers"] + config["num_single_layers"], width, split, diffusion=self.rules(config)
        )

    def rules(self, config: Config) -> DiffusionRules:
        scale, (t5, llama) = self.compression(config), config["caption_channels"]
        return DiffusionRules(
            native=Shape(1, *(side * scale for side in config["max_resolution"])),
            fps=1,
            guidance_scale=5.0,
            caption_tokens=128,
            compression=scale,
            patch=config["patch_size"],
            channels=config["in_channels"],
            text_width=t5 + llama * (max(config["llama_layers"]) + 1),
            objective_keys=FLOW_KEYS,
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        return {
            **toy_blocks(layers, heads),
            "max_resolution": [6, 6],
            "text_emb_dim": 24,
            "caption_channels": [32, 64],
            "llama_layers": [min(index, 2) for index in range(layers)],
            "text_encoder": {**toy_clip(), "projection_dim": 8},
            "text_encoder_2": {**toy_clip(), "projection_dim": 16},
            "text_encoder_3": toy_t5(32),
            "text_encoder_4": TOY_STACK | {"num_hidden_layers": 3},
            VAE: TOY_VAE,
        }

    def with_layers(self, config: Config, layers: int) -> Config:
        return {**super().with_layers(config, layers), "llama_layers": config["llama_layers"][:layers]}

    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        return self.presets["hidream-i1"] if "double_stream_blocks.0.block.ff_i.gate.weight" in shapes else None


SPEC = HiDreamSpec()
