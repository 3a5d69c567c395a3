"""Adapts diffusers' FLUX.1 transformer to the training engines, with its flow-matching objective.

This module prepares the model's inputs. The base class noises the samples and runs the denoising loop.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor

from xbackend.diffusion.family import Generation
from xbackend.family import Batch, Kernels, StockModel, Unit

from ..captions import Encoder, Tokenizer, encode_pooled, encode_unmasked
from ..denoising import FLOW_TIMESTEPS, Guidance, ImageFamily, Scheduler
from ..patches import image_position_ids
from .blocks import PLAN, BlockAttention, flux_stream_shapes, make_flux_units
from .spec import CLIP, PATCH_SIDE, SPEC, T5


class FluxFamily(ImageFamily):
    """FLUX.1, whose blocks attend over the caption and the image as one sequence."""

    spec = SPEC
    stock_class = FluxTransformer2DModel
    pipeline = "FluxPipeline"
    plan = PLAN

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Cut the model into units whose blocks use the engine's attention and the batch's rotary tables."""

        def make_attention(batch: Batch) -> BlockAttention:
            # The batch keeps the two tables apart, because context parallelism splits each sequence by itself.
            cos = torch.cat([batch["text_cos"], batch["cos"]], dim=1)[0]
            sin = torch.cat([batch["text_sin"], batch["sin"]], dim=1)[0]
            return BlockAttention(functools.partial(kernels.attention, parts=batch["parts"]), rotary=(cos, sin))

        return make_flux_units(model, make_attention, self.output_streams)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return flux_stream_shapes(batch, self.width)

    def stock_tokens(self, model: StockModel, batch: Batch) -> Tensor:
        """Run the stock model's own `forward` as a reference, and return (batch, tokens, values per patch)."""
        _frames, _channels, height, width = batch["shape"]
        caption_tokens = batch["caption"].shape[1]
        output: Tensor = model(
            hidden_states=batch["noisy"],
            encoder_hidden_states=batch["caption"],
            pooled_projections=batch["pooled"],
            timestep=batch["timesteps"],
            img_ids=image_position_ids(height // PATCH_SIDE, width // PATCH_SIDE),
            txt_ids=torch.zeros(caption_tokens, 3),
            guidance=batch.get("guidance"),
        ).sample
        return output

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Cut (batch, 1, channels, height, width) into tokens. A patch's values go by channel, row and column."""
        patches = torch.pixel_unshuffle(latents[:, 0], PATCH_SIDE)
        return patches.flatten(2).transpose(1, 2)

    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        _frames, _channels, height, _width = shape
        patches = torch.unflatten(tokens.transpose(1, 2), 2, (height // PATCH_SIDE, -1))
        return torch.pixel_shuffle(patches, PATCH_SIDE)[:, None]

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """Return the model's inputs: patch tokens, T5 and CLIP embeddings, timesteps from 0 to 1, and rotary tables.

        `noisy` is (batch, 1, channels, height, width), and `timesteps` go from 0 to 1000. `image` is not used.
        """
        batch_size, _frames, _channels, height, width = noisy.shape
        tokens = self.to_tokens(noisy).to(self.dtype)
        caption = text[T5].to(self.dtype)
        caption_tokens = caption.shape[1]

        # The tables are made on the host, because diffusers computes them in float64.
        position_ids = image_position_ids(height // PATCH_SIDE, width // PATCH_SIDE)
        cos, sin = self.meta_model.pos_embed(position_ids)
        head_size = cos.shape[1]

        batch = {
            "noisy": tokens,
            "caption": caption,
            "pooled": text[CLIP].to(self.dtype),
            "timesteps": timesteps.float() / FLOW_TIMESTEPS,
            "cos": cos[None],
            "sin": sin[None],
            # Every token of the caption is at position 0, so it is not rotated.
            "text_cos": cos.new_ones(1, caption_tokens, head_size),
            "text_sin": sin.new_zeros(1, caption_tokens, head_size),
            "shape": tuple(noisy.shape[1:]),
            # Context-parallel attention needs the unsplit length of each part of the sequence.
            "parts": (caption_tokens, tokens.shape[1]),
        }
        if self.config["guidance_embeds"]:
            # A model with guidance distilled into it is trained at a scale of 1, which is no guidance.
            batch["guidance"] = torch.ones(batch_size)
        return batch

    def guidance(self, request: Generation) -> Guidance:
        """Pass the guidance scale as an input to a guidance-distilled model, or else use classifier-free guidance."""
        if not self.config["guidance_embeds"]:
            return super().guidance(request)
        return Guidance(scale=1.0, batch_entries={"guidance": torch.tensor([request.guidance_scale])})

    def scheduler_for(self, request: Generation) -> Scheduler:
        """Return a scheduler whose noise levels are shifted by the image's size, with the stock pipeline's defaults."""
        scheduler = self.build_scheduler()
        shift = calculate_shift(
            self.rules.tokens(request.shape),
            base_seq_len=scheduler.config.get("base_image_seq_len", 256),
            max_seq_len=scheduler.config.get("max_image_seq_len", 4096),
            base_shift=scheduler.config.get("base_shift", 0.5),
            max_shift=scheduler.config.get("max_shift", 1.15),
        )
        sigmas = np.linspace(1, 1 / request.steps, request.steps)
        scheduler.set_timesteps(sigmas=sigmas, mu=shift)
        return scheduler

    def embed(self, name: str, encoder: Encoder, tokenizer: Tokenizer, captions: list[str], tokens: int) -> Tensor:
        """Embed the captions with the encoder `name`: (captions, width) for CLIP, (captions, tokens, width) for T5."""
        if name == CLIP:
            return encode_pooled(encoder, tokenizer, captions)
        return encode_unmasked(encoder, tokenizer, captions, tokens)
