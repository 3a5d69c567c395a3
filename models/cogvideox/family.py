"""Adapts diffusers' CogVideoX transformer to the training engines, with its v-prediction objective.

The model is cut into units (the input layers, each block, and the output layers), which the engines shard and assign to
pipeline stages. The base class noises the samples and runs the denoising loop.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import CogVideoXDDIMScheduler, CogVideoXTransformer3DModel
from torch import Tensor, nn

from xbackend.diffusion.family import Generation
from xbackend.family import Batch, Kernels, Linear, Region, ShardingPlan, StockModel, Streams, Unit
from xbackend.spec.diffusion import SCHEDULER
from xbackend.spec.family import Config

from ..attention_mode import AttentionThrough
from ..captions import Encoder, Tokenizer, encode_unmasked
from ..denoising import DenoisingFamily, NoisedSample, Scheduler
from ..patches import ConvolutionAsLinear
from .positions import POSITION_ENTRIES, get_rotary_tables, make_position_entries
from .spec import SPEC

_ATTENTION = "transformer_blocks.*.attn1"
_MLP = "transformer_blocks.*.ff"
#: The image-to-video model of version 1.5 takes a motion score, `ofs`, for which its pipeline always gives this value.
_MOTION_SCORE = 2.0

_PLAN = ShardingPlan(
    regions=(Region(_ATTENTION, sequence=("hidden_states", "encoder_hidden_states")), Region(_MLP)),
    columns=(
        Linear(f"{_ATTENTION}.to_q"),
        Linear(f"{_ATTENTION}.to_k"),
        Linear(f"{_ATTENTION}.to_v"),
        Linear(f"{_MLP}.net.0.proj"),
    ),
    rows=(Linear(f"{_ATTENTION}.to_out.0"), Linear(f"{_MLP}.net.2")),
    # The attention modules reshape by `heads`, so it is divided by the tensor-parallel degree.
    divided={_ATTENTION: ("heads",)},
    # Each rank applies the query and key norms to its own heads only, so their gradients are summed over the ranks.
    summed=(f"{_ATTENTION}.norm_*.*",),
    # Weights with this word in their name are never stored in float8.
    precise=("norm",),
    # Context parallelism splits these tensors along the sequence.
    sequence=frozenset({"hidden", "text", "noisy", "target", "caption", *POSITION_ENTRIES}),
)


class CogVideoXFamily(DenoisingFamily):
    """CogVideoX, whose blocks attend over the caption and the video as one sequence.

    The units pass on `hidden` (batch, video tokens, width), `text` (batch, caption tokens, width), and the embedded
    timestep `time` (batch, time width).
    """

    spec = SPEC
    stock_class = CogVideoXTransformer3DModel
    plan = _PLAN
    default_timestep_distribution = "uniform"
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.pipeline = "CogVideoXImageToVideoPipeline" if self.rules.needs_image else "CogVideoXPipeline"
        #: For each timestep, the share of a noisy sample's variance that is signal.
        self._alphas_cumprod = self.build_scheduler().alphas_cumprod.tolist()
        self._cached_position_entries = functools.lru_cache(maxsize=4)(self._make_position_entries)

    def build(self) -> nn.Module:
        """Return the stock model, without its position table if that is computed and not stored with the weights."""
        model: StockModel = super().build()
        if "patch_embed.pos_embedding" not in model.state_dict():
            # Checkpoints do not store the sinusoidal table, so the buffer would stay empty. Each batch has the table.
            model.patch_embed.pos_embedding = None
        module: nn.Module = model
        return module

    def build_plain(self) -> nn.Module:
        """Return the stock model unchanged, as the reference for `xb verify`."""
        return super().build()

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Return the input unit, a unit for each block, and the output unit, which computes the loss."""

        def run_block(index: int, streams: Streams, batch: Batch) -> Streams:
            block = model.transformer_blocks[index]
            attention = functools.partial(kernels.attention, parts=batch["parts"])
            with AttentionThrough(attention):
                hidden, text = block(streams["hidden"], streams["text"], streams["time"], get_rotary_tables(batch))
            return {"hidden": hidden, "text": text, "time": streams["time"]}

        def run_output(streams: Streams, batch: Batch) -> Streams:
            hidden = model.norm_final(streams["hidden"])
            hidden = model.norm_out(hidden, temb=streams["time"])
            return self.output_streams(model.proj_out(hidden), batch)

        input_modules = ["patch_embed", "embedding_dropout", "time_embedding"]
        if model.ofs_embedding is not None:
            input_modules.append("ofs_embedding")

        units = [Unit(tuple(input_modules), functools.partial(self._run_input, model))]
        for index in range(self.config["num_layers"]):
            units.append(Unit((f"transformer_blocks.{index}",), functools.partial(run_block, index)))
        units.append(Unit(("norm_final", "norm_out", "proj_out"), run_output))
        return units

    def _run_input(self, model: StockModel, streams: Streams, batch: Batch) -> Streams:
        """Embed the timestep, the video's patches and the caption, and add positions that are not rotary."""
        time_features = model.time_proj(batch["timesteps"]).to(self.dtype)
        time = model.time_embedding(time_features)
        if model.ofs_embedding is not None:
            motion_features = model.ofs_proj(batch["ofs"]).to(self.dtype)
            time = time + model.ofs_embedding(motion_features)

        hidden = self._embed_patches(model.patch_embed, batch["noisy"])
        text = model.patch_embed.text_proj(batch["caption"])
        if "position_table" in batch:
            hidden = hidden + batch["position_table"]
        elif "video_positions" in batch:
            learned_table = model.patch_embed.pos_embedding[0]
            hidden = hidden + learned_table[batch["video_positions"]].to(self.dtype)
            text = text + learned_table[batch["text_positions"]].to(self.dtype)
        return {"hidden": model.embedding_dropout(hidden), "text": model.embedding_dropout(text), "time": time}

    def _embed_patches(self, patch_embed: StockModel, tokens: Tensor) -> Tensor:
        """Project (batch, tokens, values per patch) to (batch, tokens, width).

        Each patch is embedded by itself, because a context-parallel rank's tokens need not make up whole frames.
        """
        if patch_embed.patch_size_t:  # Version 1.5 has a linear layer where 1.0 has a convolution.
            embedded: Tensor = patch_embed.proj(tokens)
        else:
            side = self.rules.patch
            with ConvolutionAsLinear():
                embedded = patch_embed.proj(tokens.reshape(-1, self.config["in_channels"], side, side))
        return embedded.reshape(*tokens.shape[:2], -1)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        batch_size, video_tokens = batch["noisy"].shape[:2]
        caption_tokens = batch["caption"].shape[1]
        return {
            "hidden": (batch_size, video_tokens, self.width),
            "text": (batch_size, caption_tokens, self.width),
            "time": (batch_size, self.config["time_embed_dim"]),
        }

    def stock_tokens(self, model: StockModel, batch: Batch) -> Tensor:
        """Run the stock model's own `forward` as a reference, and return (batch, tokens, values per patch)."""
        noisy = self.from_tokens(batch["noisy"], batch["shape"])
        rotary = get_rotary_tables(batch)
        output = model(noisy, batch["caption"], batch["timesteps"], ofs=batch["ofs"], image_rotary_emb=rotary)
        return self.to_tokens(output.sample)

    @property
    def _latent_scale(self) -> float:
        return float(self.vae_config["scaling_factor"])

    def clean(self, latents: Tensor) -> Tensor:
        """Scale the latents, and repeat the first frame until the frames make up whole patches."""
        missing_frames = -len(latents) % self.rules.frame_patch
        padding = [latents[:1]] * missing_frames
        return torch.cat([*padding, latents]) * self._latent_scale

    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        """Undo `clean`: drop the repeated leading frames, and restore the VAE's scale."""
        frames = self.rules.encoded_frames(request.shape.frames)
        return latents[-frames:] / self._latent_scale

    def add_noise(self, clean_latents: Tensor, noise: Tensor, level: float) -> NoisedSample:
        """Noise the sample by the scheduler's discrete schedule. The target is the velocity of v-prediction."""
        timestep_count = len(self._alphas_cumprod)
        timestep = min(int(level * timestep_count), timestep_count - 1)
        signal_variance = self._alphas_cumprod[timestep]
        signal_scale = math.sqrt(signal_variance)
        noise_scale = math.sqrt(1 - signal_variance)

        loss_weight = 1.0
        if self.objective.snr_gamma is not None:
            # This is Min-SNR weighting for a velocity target: min(SNR, gamma) / (SNR + 1).
            loss_weight = min(signal_variance, self.objective.snr_gamma * (1 - signal_variance))
        return NoisedSample(
            latents=signal_scale * clean_latents + noise_scale * noise,
            target=signal_scale * noise - noise_scale * clean_latents,
            timestep=timestep,
            loss_weight=loss_weight,
        )

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Cut latents into patches that may span frames. A patch's values go by channel, frame, row and column."""
        batch, frames, channels, height, width = latents.shape
        depth = self.rules.frame_patch
        side = self.rules.patch
        split = latents.reshape(batch, frames // depth, depth, channels, height // side, side, width // side, side)
        # (batch, patch frames, patch rows, patch columns, channels, depth, side, side)
        by_patch = split.permute(0, 1, 4, 6, 3, 2, 5, 7)
        return by_patch.flatten(4).flatten(1, 3)

    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        batch = len(tokens)
        frames, _channels, height, width = shape
        depth = self.rules.frame_patch
        side = self.rules.patch
        by_patch = tokens.reshape(batch, frames // depth, height // side, width // side, -1, depth, side, side)
        # (batch, patch frames, depth, channels, patch rows, side, patch columns, side)
        split = by_patch.permute(0, 1, 5, 4, 2, 6, 3, 7)
        return split.reshape(batch, frames, -1, height, width)

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """Return the model's inputs: patch tokens, caption embeddings, timesteps and positions.

        `noisy` is (batch, frames, channels, height, width), and `text` has each text encoder's embeddings. `image` is
        the latents of the conditioning frame for an image-to-video model, and otherwise None.
        """
        if image is not None:
            noisy = self._append_image_channels(noisy, image)
        _batch, frames, _channels, height, width = noisy.shape
        tokens = self.to_tokens(noisy).to(self.dtype)
        caption = text["text_encoder"].to(self.dtype)
        return {
            "noisy": tokens,
            "caption": caption,
            "timesteps": timesteps.long(),
            "ofs": torch.tensor([_MOTION_SCORE]),
            "shape": tuple(noisy.shape[1:]),
            # Context-parallel attention needs the unsplit length of each part of the sequence.
            "parts": (caption.shape[1], tokens.shape[1]),
            **self._cached_position_entries(frames, height, width),
        }

    def _append_image_channels(self, noisy: Tensor, image: Tensor) -> Tensor:
        """Double the channels of `noisy`. The new ones hold the image in the first frame, and zeros in the others."""
        condition = torch.zeros_like(noisy)
        # The stock pipeline of version 1.5 scales the image the other way round.
        if self.vae_config["invert_scale_latents"]:
            condition[:, :1] = image / self._latent_scale
        else:
            condition[:, :1] = image * self._latent_scale
        return torch.cat([noisy, condition], dim=2)

    def _make_position_entries(self, frames: int, height: int, width: int) -> dict[str, Tensor]:
        return make_position_entries(
            self.config, lambda: self.meta_model, frames=frames, height=height, width=width, dtype=self.dtype
        )

    def build_scheduler(self) -> Scheduler:
        return CogVideoXDDIMScheduler.from_config(dict(self.config[SCHEDULER]))

    def embed(self, name: str, encoder: Encoder, tokenizer: Tokenizer, captions: list[str], tokens: int) -> Tensor:
        """Return T5's states for each caption, as (captions, tokens, width). The padding is not masked."""
        return encode_unmasked(encoder, tokenizer, captions, tokens)
