"""Autoregressive pyramid flow: its batches, its loss and its sampling, on diffusers' Flux transformer.

The published model, miniFLUX, has Flux's weights and blocks. It makes a video one latent frame at a time, and denoises
each frame in three stages of rising resolution. The transformer's input is a clip: the earlier frames at reduced
resolutions, followed by the noisy frame.
"""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from xbackend.data.samples import Sample
from xbackend.diffusion.family import Generation, Predict
from xbackend.family import Batch, Initial, Kernels, StockModel, Unit
from xbackend.kernels.attention import attend_in_time

from ..attention_mode import AttentionThrough
from ..captions import Encoder, Tokenizer, encode_masked, encode_pooled
from ..diffusers_family import DiffusersFamily, StockVae, count_real_samples
from ..flux.blocks import PLAN, BlockAttention, flux_stream_shapes, make_flux_units
from ..flux.spec import CLIP, T5
from ..patches import patchify, unpatchify
from .noising import get_latent_statistics, noise_clip
from .sequence import apply_rotary, build_sequence
from .spec import SPEC, STAGES, choose_history_levels, compute_level_sizes
from .stages import SCHEDULE, TIMESTEPS, build_pyramid, downsample_noise, enter_stage, sampling_sigmas
from .vae import CausalVideoVAE

_EMBEDDING_INIT_STD = 0.02


class PyramidFlowFamily(DiffusersFamily):
    """Pyramid flow, in which a sample trains one stage of one latent frame, given the frames before it."""

    spec = SPEC
    stock_class = FluxTransformer2DModel
    pipeline = None
    plan = PLAN

    @property
    def vae_class(self) -> type[StockVae]:
        vae_class: type[StockVae] = CausalVideoVAE
        return vae_class

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the config under the published model's class name, which diffusers' own writer would replace."""
        config = {"_class_name": SPEC.model_types[0]}
        for key in SPEC.defaults:
            config[key] = self.config[key]
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")

    def stored_names(self, name: str) -> Sequence[str]:
        # Upstream's trainer saves the transformer under the prefix `dit`.
        return [name, f"dit.{name}"]

    def initial(self, name: str) -> Initial:
        """Start the modulations and the output at zero, the embeddings small, and the rest by Xavier's rule."""
        if "attn.norm_" in name:
            return Initial(mean=1.0)
        if name.endswith(".bias") or "norm" in name or name.startswith("proj_out"):
            return Initial()
        if name.startswith(("time_text_embed", "context_embedder")):
            return Initial(std=_EMBEDDING_INIT_STD)
        fan_out, fan_in = self.meta_model.get_parameter(name).shape
        return Initial(std=math.sqrt(2 / (fan_in + fan_out)), uniform=True)

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Cut the model into Flux's units, with attention that rotates each sample by its own positions.

        `batch["times"]` keeps a frame from attending to padding and, in a causal model, to later frames.
        """

        def make_attention(batch: Batch) -> BlockAttention:
            def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
                query = apply_rotary(query, batch["cos"], batch["sin"])
                key = apply_rotary(key, batch["cos"], batch["sin"])
                return kernels.attention(query, key, value, parts=batch["parts"], times=batch["times"], scale=scale)

            # Each sample has positions of its own, and the stock block would rotate all samples alike.
            return BlockAttention(attend, rotary=None)

        return make_flux_units(model, make_attention, self.output_streams)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return flux_stream_shapes(batch, self.width)

    def stock_tokens(self, model: StockModel, batch: Batch) -> Tensor:
        """Run the stock model on one sample at a time, because it takes only one set of positions."""

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor, scale: None) -> Tensor:
            return attend_in_time(scaled_dot_product_attention, query, key, value, [batch["times"][index]])

        caption_tokens = batch["caption"].shape[1]
        outputs = []
        for index, position_ids in enumerate(batch["position_ids"]):  # Each token's time, row and column.
            sample = slice(index, index + 1)
            with AttentionThrough(functools.partial(attend, index)):
                output = model(
                    hidden_states=batch["noisy"][sample],
                    encoder_hidden_states=batch["caption"][sample],
                    pooled_projections=batch["pooled"][sample],
                    timestep=batch["timesteps"][sample],
                    img_ids=position_ids,
                    txt_ids=torch.zeros(caption_tokens, 3),
                )
            outputs.append(output.sample)
        return torch.cat(outputs)

    def inputs(
        self, clips: Sequence[Sequence[Tensor]], timesteps: Tensor, text: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """Return the batch without its targets. A clip's frames are (channels, height, width), the noisy one last."""
        caption = text[T5]
        batch = build_sequence(
            clips,
            is_caption_token=caption.any(dim=2),
            rotary_embedding=self.meta_model.pos_embed,
            is_causal=self.config["use_temporal_causal"],
        )
        batch["noisy"] = batch["noisy"].to(self.dtype)
        batch["caption"] = caption.to(self.dtype)
        batch["pooled"] = text[CLIP].to(self.dtype)
        batch["timesteps"] = timesteps / TIMESTEPS
        return batch

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        """Return `inputs` with the number of real `samples`, and `target`: (batch, tokens, values per patch + 1).

        A target's last value is its token's weight in the loss, so that the two split alike over context-parallel
        ranks. Only the tokens of the noisy frame have a weight.
        """
        clips = [noise_clip(sample) for sample in samples]
        timesteps = torch.tensor([clip.timestep for clip in clips])
        batch = self.inputs([clip.frames for clip in clips], timesteps, self.stack_caption_embeddings(samples))

        batch_size, tokens, values = batch["noisy"].shape
        target = torch.zeros(batch_size, tokens, values + 1)
        for index, clip in enumerate(clips):
            noisy_frame = batch["noisy_frame_slices"][index]
            target[index, noisy_frame, :-1] = patchify(clip.target[None])[0]
            if not samples[index].is_padding:
                target[index, noisy_frame, -1] = 1 / clip.target.numel()
        return batch | {"target": target, "samples": count_real_samples(samples)}

    def summed_loss(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the sum over the samples of the mean squared error of their noisy frame, in fp32."""
        target: Tensor = batch["target"][..., :-1]
        token_weights: Tensor = batch["target"][..., -1]
        token_errors = (output.float() - target).square().sum(dim=2)
        return (token_errors * token_weights).sum()

    def predictions(self, request: Generation) -> int:
        """Return how many times `generate` runs the transformer for this request."""
        frames = self.rules.latent_frames(request.shape.frames)
        return STAGES * sum(_count_steps_per_stage(request, frame) for frame in range(frames))

    def generate(self, predict: Predict, request: Generation) -> Tensor:
        """Generate a video frame by frame, and return its latents on the scale that the VAE decodes.

        `predict(batch, shape)` runs the transformer, and returns its output tokens of that shape on the host.
        """
        generator = torch.Generator().manual_seed(request.seed)
        # For each frame that has been made, its latents at every level.
        pyramids: list[list[Tensor]] = []
        for _ in range(self.rules.latent_frames(request.shape.frames)):
            frame = self._generate_frame(predict, request, history_pyramids=pyramids, generator=generator)
            pyramids.append(build_pyramid(frame))

        latents = torch.cat([levels[-1] for levels in pyramids])
        mean, deviation = get_latent_statistics(len(pyramids))
        return torch.addcmul(mean, latents, deviation)

    def _generate_frame(
        self, predict: Predict, request: Generation, *, history_pyramids: list[list[Tensor]], generator: torch.Generator
    ) -> Tensor:
        """Denoise the next frame, given the pyramids of all previous frames. Return (1, channels, height, width)."""
        compression = self.rules.compression
        sizes = compute_level_sizes(request.shape.height // compression, request.shape.width // compression)
        sigmas = sampling_sigmas(_count_steps_per_stage(request, frame=len(history_pyramids)))
        text = self.stack_prompt_embeddings(request, request.guidance_scale)
        # With guidance, each prediction is for the negative prompt and then for the prompt.
        copies = len(text[CLIP])

        def draw_noise(level: int) -> Tensor:
            return torch.randn(1, self.rules.channels, *sizes[level], generator=generator)

        latents = downsample_noise(0, draw_noise(STAGES - 1))
        for stage in range(STAGES):
            if stage > 0:
                latents = enter_stage(stage, latents, draw_noise(stage))
            levels = choose_history_levels(stage, len(history_pyramids))
            history = [history_pyramids[time][level][0] for time, level in enumerate(levels)]

            for sigma, next_sigma in itertools.pairwise(sigmas):
                clip = [*history, latents[0]]
                timesteps = torch.full((copies,), SCHEDULE[stage].timestep(sigma))
                batch = self.inputs([clip] * copies, timesteps, text)
                predicted_tokens = predict(batch, batch["noisy"].shape)

                noisy_frame = batch["noisy_frame_slices"][0]
                velocities = unpatchify(predicted_tokens[:, noisy_frame], latents.shape)
                guided = torch.lerp(velocities[0], velocities[-1], request.guidance_scale)
                latents = latents + (next_sigma - sigma) * guided
        return latents

    def embed(self, name: str, encoder: Encoder, tokenizer: Tokenizer, captions: list[str], tokens: int) -> Tensor:
        """Embed the captions. T5's states are zeros at the padding, by which `inputs` recognises it."""
        if name == CLIP:
            return encode_pooled(encoder, tokenizer, captions)
        return encode_masked(encoder, tokenizer, captions, tokens)


def _count_steps_per_stage(request: Generation, frame: int) -> int:
    """Return the denoising steps per stage for a frame. Frames after the first take half as many, rounded up."""
    if frame == 0:
        return request.steps
    return math.ceil(request.steps / 2)
