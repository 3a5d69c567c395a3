"""FLUX.1 on the stock diffusers model, with its flow objective."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor

from xbackend.diffusion.family import Generation
from xbackend.family import Batch, Kernels, Unit

from ..captions import clip_pooled, states_with_padding
from ..denoising import ImageFamily
from ..diffusers_family import AttentionThrough
from ..patches import grid_places
from .blocks import PLAN, flux_stream_shapes, flux_units
from .spec import SPEC

_SHIFT_KEYS = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}


class FluxFamily(ImageFamily):
    spec = SPEC
    stock_class = FluxTransformer2DModel
    pipeline = "FluxPipeline"
    plan = PLAN

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        def attending(batch: Batch) -> tuple[AttentionThrough, tuple[Tensor, Tensor]]:
            cos, sin = (torch.cat([batch[f"text_{name}"], batch[name]], 1)[0] for name in ("cos", "sin"))
            return AttentionThrough(functools.partial(kernels.attention, parts=batch["parts"])), (cos, sin)

        return flux_units(model, attending, self.finish)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return flux_stream_shapes(batch, self.width)

    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        places, words = grid_places(*(side // 2 for side in batch["shape"][2:])), torch.zeros(batch["parts"][0], 3)
        given = (batch[name] for name in ("noisy", "caption", "pooled", "timesteps"))
        output: Tensor = model(*given, places, words, batch.get("guidance")).sample
        return output

    def to_tokens(self, latents: Tensor) -> Tensor:
        return torch.pixel_unshuffle(latents[:, 0], 2).flatten(2).transpose(1, 2)

    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.pixel_shuffle(torch.unflatten(tokens.transpose(1, 2), 2, (shape[2] // 2, -1)), 2)[:, None]

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        tokens, caption = self.to_tokens(noisy).to(self.dtype), text["text_encoder_2"].to(self.dtype)
        # On the host, where diffusers makes them in float64.
        cos, sin = (table[None] for table in self._empty.pos_embed(grid_places(*(s // 2 for s in noisy.shape[3:]))))
        batch = {
            "noisy": tokens,
            "caption": caption,
            "pooled": text["text_encoder"].to(self.dtype),
            "timesteps": timesteps.float() / 1000,
            "cos": cos,
            "sin": sin,
            "text_cos": cos.new_ones(1, caption.shape[1], cos.shape[2]),
            "text_sin": sin.new_zeros(1, caption.shape[1], sin.shape[2]),
            "shape": tuple(noisy.shape[1:]),
            "parts": (caption.shape[1], tokens.shape[1]),
        }
        # A model with guidance distilled into it is trained at 1, which is none.
        return batch | ({"guidance": torch.ones(len(noisy))} if self.config["guidance_embeds"] else {})

    def guidance(self, request: Generation) -> tuple[float, dict[str, Tensor]]:
        if not self.config["guidance_embeds"]:
            return super().guidance(request)
        return 1.0, {"guidance": torch.tensor([request.guidance_scale])}

    def scheduler_for(self, request: Generation) -> Any:
        scheduler, steps = self.new_scheduler(), request.steps
        rule = (scheduler.config.get(key, usual) for key, usual in _SHIFT_KEYS.items())
        shift = calculate_shift(self.rules.tokens(request.shape), *rule)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)
        return scheduler

    def embed(self, name: str, encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
        if name == "text_encoder":
            return clip_pooled(encoder, tokenizer, captions)
        return states_with_padding(encoder, tokenizer, captions, tokens)
