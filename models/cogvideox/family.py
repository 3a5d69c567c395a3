"""CogVideoX as units over the stock diffusers model, with its velocity objective."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import CogVideoXDDIMScheduler, CogVideoXTransformer3DModel
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor, nn

from xbackend.diffusion.family import Generation
from xbackend.family import Batch, Kernels, Linear, Region, ShardingPlan, Streams, Unit
from xbackend.spec.diffusion import SCHEDULER
from xbackend.spec.family import Config

from ..captions import states_with_padding
from ..denoising import DenoisingFamily, Noised
from ..diffusers_family import AttentionThrough
from ..patches import ConvolutionAsLinear
from .spec import SPEC

_ATTENTION, _MLP = "transformer_blocks.*.attn1", "transformer_blocks.*.ff"
#: What the image-to-video model of version 1.5 is always given as its motion score.
_OFS = 2.0


class CogVideoXFamily(DenoisingFamily):
    """The streams are `hidden`, `text` and the embedded `time`."""

    spec = SPEC
    stock_class = CogVideoXTransformer3DModel
    usual_timesteps = "uniform"
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.pipeline = "CogVideoXImageToVideoPipeline" if self.rules.needs_image else "CogVideoXPipeline"
        self.plan = ShardingPlan(
            regions=(Region(_ATTENTION, sequence=("hidden_states", "encoder_hidden_states")), Region(_MLP)),
            columns=(*(Linear(f"{_ATTENTION}.to_{name}") for name in "qkv"), Linear(f"{_MLP}.net.0.proj")),
            rows=(Linear(f"{_ATTENTION}.to_out.0"), Linear(f"{_MLP}.net.2")),
            divided={_ATTENTION: ("heads",)},
            summed=(f"{_ATTENTION}.norm_*.*",),
            precise=("norm",),
            sequence=frozenset(
                {"hidden", "text", "noisy", "target", "caption", "cos", "sin", "table", "places", "words"}
            ),
        )
        self._signal = self.new_scheduler().alphas_cumprod.tolist()
        self._positions = functools.lru_cache(maxsize=4)(self._make_positions)

    def build(self) -> nn.Module:
        model: Any = super().build()
        if "patch_embed.pos_embedding" not in model.state_dict():
            # No file has the fixed table, so batches bring it.
            model.patch_embed.pos_embedding = None
        module: nn.Module = model
        return module

    def build_plain(self) -> nn.Module:
        return super().build()

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        patches, has_ofs = model.patch_embed, model.ofs_embedding is not None

        def embed(streams: Streams, batch: Batch) -> Streams:
            time = model.time_embedding(model.time_proj(batch["timesteps"]).to(self.dtype))
            if has_ofs:
                time = time + model.ofs_embedding(model.ofs_proj(batch["ofs"]).to(self.dtype))
            # Patch by patch, since a context-parallel rank's tokens need not make up whole frames.
            noisy, side = batch["noisy"], self.rules.patch
            if patches.patch_size_t:
                hidden = patches.proj(noisy)
            else:
                with ConvolutionAsLinear():
                    hidden = patches.proj(noisy.reshape(-1, self.config["in_channels"], side, side))
            hidden, text = hidden.reshape(*noisy.shape[:2], -1), patches.text_proj(batch["caption"])
            if "table" in batch:
                hidden = hidden + batch["table"]
            elif "places" in batch:
                learned = patches.pos_embedding[0]
                hidden, text = (
                    hidden + learned[batch["places"]].to(self.dtype),
                    text + learned[batch["words"]].to(self.dtype),
                )
            return {"hidden": model.embedding_dropout(hidden), "text": model.embedding_dropout(text), "time": time}

        def block(index: int, streams: Streams, batch: Batch) -> Streams:
            with AttentionThrough(functools.partial(kernels.attention, parts=batch["parts"])):
                layer = model.transformer_blocks[index]
                hidden, text = layer(streams["hidden"], streams["text"], streams["time"], _rotary(batch))
            return {"hidden": hidden, "text": text, "time": streams["time"]}

        def output(streams: Streams, batch: Batch) -> Streams:
            hidden = model.norm_out(model.norm_final(streams["hidden"]), temb=streams["time"])
            return self.finish(model.proj_out(hidden), batch)

        blocks = range(self.config["num_layers"])
        return [
            Unit(("patch_embed", "embedding_dropout", "time_embedding", *["ofs_embedding"] * has_ofs), embed),
            *(Unit((f"transformer_blocks.{index}",), functools.partial(block, index)) for index in blocks),
            Unit(("norm_final", "norm_out", "proj_out"), output),
        ]

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return {
            "hidden": (*batch["noisy"].shape[:2], self.width),
            "text": (*batch["caption"].shape[:2], self.width),
            "time": (len(batch["noisy"]), self.config["time_embed_dim"]),
        }

    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        noisy = self.from_tokens(batch["noisy"], batch["shape"])
        output = model(noisy, batch["caption"], batch["timesteps"], ofs=batch["ofs"], image_rotary_emb=_rotary(batch))
        return self.to_tokens(output.sample)

    def clean(self, latents: Tensor) -> Tensor:
        copies = -len(latents) % self.rules.frame_patch
        scale: float = self.vae_config["scaling_factor"]
        return torch.cat([*[latents[:1]] * copies, latents]) * scale

    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        frames = self.rules.encoded_frames(request.shape.frames)
        scale: float = self.vae_config["scaling_factor"]
        return latents[-frames:] / scale

    def add_noise(self, clean: Tensor, noise: Tensor, level: float) -> Noised:
        timestep = min(int(level * len(self._signal)), len(self._signal) - 1)
        signal, gamma = self._signal[timestep], self.objective.snr_gamma
        kept, added = math.sqrt(signal), math.sqrt(1 - signal)
        # Min-SNR for a velocity target: min(SNR, gamma) / (SNR + 1).
        weight = 1.0 if gamma is None else min(signal, gamma * (1 - signal))
        return Noised(kept * clean + added * noise, kept * noise - added * clean, timestep, weight)

    def to_tokens(self, latents: Tensor) -> Tensor:
        (count, frames, channels, height, width), deep, side = latents.shape, self.rules.frame_patch, self.rules.patch
        cut = latents.reshape(count, frames // deep, deep, channels, height // side, side, width // side, side)
        return cut.permute(0, 1, 4, 6, 3, 2, 5, 7).flatten(4).flatten(1, 3)

    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        (frames, _, height, width), deep, side = shape, self.rules.frame_patch, self.rules.patch
        cut = tokens.reshape(len(tokens), frames // deep, height // side, width // side, -1, deep, side, side)
        return cut.permute(0, 1, 5, 4, 2, 6, 3, 7).reshape(len(tokens), frames, -1, height, width)

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        if image is not None:
            # As the stock pipeline scales it, which for version 1.5 is the other way round.
            scale, first = self.vae_config["scaling_factor"], torch.zeros_like(noisy)
            first[:, :1] = image / scale if self.vae_config["invert_scale_latents"] else image * scale
            noisy = torch.cat([noisy, first], 2)
        tokens, caption = self.to_tokens(noisy).to(self.dtype), text["text_encoder"].to(self.dtype)
        return {
            "noisy": tokens,
            "caption": caption,
            "timesteps": timesteps.long(),
            "ofs": torch.tensor([_OFS]),
            "shape": tuple(noisy.shape[1:]),
            "parts": (caption.shape[1], tokens.shape[1]),
            **self._positions(noisy.shape[1], *noisy.shape[3:]),
        }

    def _make_positions(self, frames: int, height: int, width: int) -> dict[str, Tensor]:
        """Each is (1, sequence, ...)."""
        config, side, positions = self.config, self.rules.patch, {}
        grid, shown = (height // side, width // side), (frames - 1) * config["temporal_compression_ratio"] + 1
        if config["use_rotary_positional_embeddings"]:
            crop = get_resize_crop_region_for_grid(
                grid, config["sample_width"] // side, config["sample_height"] // side
            )
            kind = "slice" if config["patch_size_t"] else "linspace"
            depth = frames // self.rules.frame_patch
            tables = get_3d_rotary_pos_embed(
                config["attention_head_dim"], crop, grid, depth, grid_type=kind, max_size=grid
            )
            positions = {"cos": tables[0][None], "sin": tables[1][None]}
        words = config["max_text_seq_length"]
        if config["use_learned_positional_embeddings"] and shown == config["sample_frames"]:
            everywhere = torch.arange(words + frames * math.prod(grid))[None]
            positions |= {"words": everywhere[:, :words], "places": everywhere[:, words:]}
        elif config["use_learned_positional_embeddings"] or not config["use_rotary_positional_embeddings"]:
            fixed = self._empty.patch_embed._get_positional_embeddings(height, width, shown)
            positions["table"] = fixed[:, words:].to(self.dtype)
        return positions

    def new_scheduler(self) -> Any:
        return CogVideoXDDIMScheduler.from_config(dict(self.config[SCHEDULER]))

    def embed(self, name: str, encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
        return states_with_padding(encoder, tokenizer, captions, tokens)


def _rotary(batch: Batch) -> tuple[Tensor, Tensor] | None:
    return (batch["cos"][0], batch["sin"][0]) if "cos" in batch else None
