"""Adapts diffusers' Wan 2.1 transformer to the training engines, with its flow-matching objective.

The model is cut into units (the input layers, each block, and the output layers), which the engines shard and assign to
pipeline stages. The base class noises the samples and runs the denoising loop.
"""

import functools
import html
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from torch import Tensor, nn

from xbackend.diffusion.family import Generation
from xbackend.errors import InputError
from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, StockModel, Streams, Unit

from ..attention_mode import AttentionThrough
from ..captions import Encoder, Tokenizer, encode_masked
from ..denoising import DenoisingFamily
from ..patches import ConvolutionAsLinear
from .spec import PATCH_SIZE, SPEC

#: A block's self-attention and its cross-attention.
_ATTENTIONS = "blocks.*.attn*"
_MLP = "blocks.*.ffn"
#: The name of the parameters that hold learned shifts and scales. Each block has one, and so does the output.
_SCALE_SHIFT_TABLE = "scale_shift_table"
#: The timestep gives each block a shift, a scale and a gate for its attention, and the same for its MLP.
_MODULATION_VECTORS = 6


class _OutputTable(nn.Module):
    """Wraps the stock model's bare `scale_shift_table` parameter in a module, because engines gather only modules."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, time: Tensor) -> Tensor:
        """Return the output's shift and scale as (batch, 2, width), from the embedded timestep (batch, width)."""
        return self.weight + time[:, None]


class WanFamily(DenoisingFamily):
    """Wan 2.1, whose blocks attend within the video and then across to the caption.

    The units pass on `hidden` (batch, video tokens, width), `text` (batch, caption tokens, width), the embedded
    timestep `time` (batch, width), and its `modulation` (batch, 6, width). Every rank has all of `text`.
    """

    spec = SPEC
    stock_class = WanTransformer3DModel
    pipeline = "WanPipeline"
    plan = ShardingPlan(
        # The caption is replicated on every rank, whereas the video tokens may be split.
        regions=(Region(_ATTENTIONS, whole=("encoder_hidden_states",)), Region(_MLP)),
        columns=(
            Linear(f"{_ATTENTIONS}.to_q"),
            Linear(f"{_ATTENTIONS}.to_k"),
            Linear(f"{_ATTENTIONS}.to_v"),
            Linear(f"{_MLP}.net.0.proj"),
        ),
        rows=(Linear(f"{_ATTENTIONS}.to_out.0"), Linear(f"{_MLP}.net.2")),
        # The attention modules reshape by `heads`, so it is divided by the tensor-parallel degree.
        divided={_ATTENTIONS: ("heads",)},
        # The query and key norms span all heads, so their statistics are summed over the tensor-parallel ranks.
        norms=(f"{_ATTENTIONS}.norm_*",),
        # Context parallelism splits these tensors along the sequence.
        sequence=frozenset({"hidden", "noisy", "target", "cos", "sin"}),
    )

    def build(self) -> nn.Module:
        """Return the stock model, with the output's table moved into a module of the same name."""
        model = self.build_plain()
        table = model.get_parameter(_SCALE_SHIFT_TABLE)
        delattr(model, _SCALE_SHIFT_TABLE)
        model.add_module(_SCALE_SHIFT_TABLE, _OutputTable(table))
        return model

    def build_plain(self) -> nn.Module:
        """Return the stock model unchanged, as the reference for `xb verify`."""
        return super().build()

    def upstream_name(self, name: str) -> str:
        """Return diffusers' name for a parameter, which differs only for the table that `build` has moved."""
        if name == f"{_SCALE_SHIFT_TABLE}.weight":
            return _SCALE_SHIFT_TABLE
        return name

    def initial(self, name: str) -> Initial:
        if _SCALE_SHIFT_TABLE in name:
            return Initial(std=self.width**-0.5)
        return super().initial(name)

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Return the input unit, a unit for each block, and the output unit, which computes the loss."""

        def run_input(streams: Streams, batch: Batch) -> Streams:
            # Each patch is embedded by itself, because a context-parallel rank's tokens need not make up whole frames.
            noisy = batch["noisy"]
            channels_last = noisy.reshape(-1, *PATCH_SIZE, self.rules.channels)
            patches = channels_last.permute(0, 4, 1, 2, 3)
            time, modulation, text, _image = model.condition_embedder(batch["timesteps"], batch["caption"])
            with ConvolutionAsLinear():
                hidden = model.patch_embedding(patches).reshape(*noisy.shape[:2], -1)
            modulation = modulation.unflatten(1, (_MODULATION_VECTORS, -1))
            return {"hidden": hidden, "text": text, "time": time, "modulation": modulation}

        def run_block(index: int, streams: Streams, batch: Batch) -> Streams:
            self_attention = functools.partial(kernels.attention, parts=batch["parts"])
            # Every rank has all of the caption, so its keys need no exchange between context-parallel ranks.
            cross_attention = functools.partial(kernels.attention, whole_keys=True)
            rotary = (batch["cos"], batch["sin"])
            with AttentionThrough(self_attention, cross_attention):
                hidden = model.blocks[index](streams["hidden"], streams["text"], streams["modulation"], rotary)
            return streams | {"hidden": hidden}

        def run_output(streams: Streams, batch: Batch) -> Streams:
            shift, scale = model.scale_shift_table(streams["time"].float()).chunk(2, dim=1)
            hidden = model.norm_out(streams["hidden"].float()) * (1 + scale) + shift
            return self.output_streams(model.proj_out(hidden.to(self.dtype)), batch)

        units = [Unit(("patch_embedding", "condition_embedder"), run_input)]
        for index in range(len(model.blocks)):
            units.append(Unit((f"blocks.{index}",), functools.partial(run_block, index)))
        units.append(Unit((_SCALE_SHIFT_TABLE, "norm_out", "proj_out"), run_output))
        return units

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        batch_size, video_tokens = batch["noisy"].shape[:2]
        caption_tokens = batch["caption"].shape[1]
        return {
            "hidden": (batch_size, video_tokens, self.width),
            "text": (batch_size, caption_tokens, self.width),
            "modulation": (batch_size, _MODULATION_VECTORS, self.width),
            "time": (batch_size, self.width),
        }

    def stock_tokens(self, model: StockModel, batch: Batch) -> Tensor:
        """Run the stock model's own `forward` as a reference, and return (batch, tokens, values per patch)."""
        # The stock model has the channels before the frames.
        noisy = self.from_tokens(batch["noisy"], batch["shape"]).transpose(1, 2)
        output = model(noisy, batch["timesteps"], batch["caption"]).sample
        return self.to_tokens(output.transpose(1, 2))

    def _get_channel_statistic(self, key: str) -> Tensor:
        """Return the VAE's `latents_mean` or `latents_std` as (channels, 1, 1), which broadcasts over latents."""
        return torch.tensor(self.vae_config[key], dtype=torch.float32)[:, None, None]

    def clean(self, latents: Tensor) -> Tensor:
        """Normalize the VAE's latents with its mean and standard deviation for each channel."""
        return (latents - self._get_channel_statistic("latents_mean")) / self._get_channel_statistic("latents_std")

    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        """Undo `clean`, so that the VAE can decode the latents."""
        return latents * self._get_channel_statistic("latents_std") + self._get_channel_statistic("latents_mean")

    def first_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Draw the initial noise channels first, as the stock pipeline does, so that a seed gives the same video."""
        frames, channels, height, width = shape
        return torch.randn(channels, frames, height, width, generator=generator).transpose(0, 1)

    @functools.cached_property
    def _rotary_embedding(self) -> nn.Module:
        """A copy of the model's rotary embedding on the host, because diffusers computes its tables in float64."""
        return WanRotaryPosEmbed(
            attention_head_dim=self.config["attention_head_dim"],
            patch_size=self.config["patch_size"],
            max_seq_len=self.config["rope_max_seq_len"],
        )

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """Return the model's inputs: patch tokens, caption embeddings, timesteps and rotary tables.

        `noisy` is (batch, frames, channels, height, width), and `text` has the encoder's embeddings. `image` is not
        used.
        """
        tokens = self.to_tokens(noisy).to(self.dtype)
        cos, sin = self._rotary_embedding(noisy.transpose(1, 2))
        return {
            "noisy": tokens,
            "caption": text["text_encoder"].to(self.dtype),
            "timesteps": timesteps.float(),
            "cos": cos.float(),
            "sin": sin.float(),
            "shape": tuple(noisy.shape[1:]),
            # Context-parallel attention needs the unsplit length of each part of the sequence.
            "parts": (tokens.shape[1],),
        }

    def embed(self, name: str, encoder: Encoder, tokenizer: Tokenizer, captions: list[str], tokens: int) -> Tensor:
        """Clean the captions, and return UMT5's states as (captions, tokens, width), with zeros at the padding."""
        cleaned = [_clean_caption(caption) for caption in captions]
        return encode_masked(encoder, tokenizer, cleaned, tokens)


def _clean_caption(caption: str) -> str:
    """Clean a caption as Wan's tokenizer does. diffusers' `prompt_clean` silently skips ftfy where it is absent."""
    try:
        import ftfy
    except ImportError:
        raise InputError(
            "Wan's captions are cleaned with ftfy, which is not installed. Run `pip install ftfy`."
        ) from None
    repaired = ftfy.fix_text(caption)
    unescaped = html.unescape(html.unescape(repaired))
    return " ".join(unescaped.split())
