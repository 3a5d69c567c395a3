"""Wan 2.1 as units over the stock diffusers model, with its flow objective."""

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
from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, Streams, Unit

from ..captions import states_without_padding
from ..denoising import DenoisingFamily
from ..diffusers_family import AttentionThrough
from ..patches import ConvolutionAsLinear
from .spec import SPEC

_ATTENTIONS, _MLP, _TABLE = "blocks.*.attn*", "blocks.*.ffn", "scale_shift_table"


class _OutputTable(nn.Module):
    """The one weight that the stock model keeps outside any layer. Units own, and engines gather, only modules."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, time: Tensor) -> Tensor:
        return self.weight + time[:, None]


class WanFamily(DenoisingFamily):
    """The streams are `hidden`, `text`, the embedded `time` and its `modulation`. Every rank has all of `text`."""

    spec = SPEC
    stock_class = WanTransformer3DModel
    pipeline = "WanPipeline"
    plan = ShardingPlan(
        regions=(Region(_ATTENTIONS, whole=("encoder_hidden_states",)), Region(_MLP)),
        columns=(*(Linear(f"{_ATTENTIONS}.to_{name}") for name in "qkv"), Linear(f"{_MLP}.net.0.proj")),
        rows=(Linear(f"{_ATTENTIONS}.to_out.0"), Linear(f"{_MLP}.net.2")),
        divided={_ATTENTIONS: ("heads",)},
        norms=(f"{_ATTENTIONS}.norm_*",),
        sequence=frozenset({"hidden", "noisy", "target", "cos", "sin"}),
    )

    def build(self) -> nn.Module:
        model: Any = self.build_plain()
        model.add_module(_TABLE, _OutputTable(model._parameters.pop(_TABLE)))
        module: nn.Module = model
        return module

    def build_plain(self) -> nn.Module:
        return super().build()

    def upstream_name(self, name: str) -> str:
        return _TABLE if name == f"{_TABLE}.weight" else name

    def initial(self, name: str) -> Initial:
        return Initial(std=self.width**-0.5) if _TABLE in name else super().initial(name)

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        def embed(streams: Streams, batch: Batch) -> Streams:
            # Patch by patch, since a context-parallel rank's tokens need not make up whole frames.
            noisy = batch["noisy"]
            patches = noisy.reshape(-1, 1, 2, 2, self.rules.channels).permute(0, 4, 1, 2, 3)
            time, modulation, text, _ = model.condition_embedder(batch["timesteps"], batch["caption"])
            with ConvolutionAsLinear():
                hidden = model.patch_embedding(patches).reshape(*noisy.shape[:2], -1)
            return {"hidden": hidden, "text": text, "time": time, "modulation": modulation.unflatten(1, (6, -1))}

        def block(index: int, streams: Streams, batch: Batch) -> Streams:
            over_video = functools.partial(kernels.attention, parts=batch["parts"])
            with AttentionThrough(over_video, functools.partial(kernels.attention, whole_keys=True)):
                given = (streams[name] for name in ("hidden", "text", "modulation"))
                return streams | {"hidden": model.blocks[index](*given, (batch["cos"], batch["sin"]))}

        def output(streams: Streams, batch: Batch) -> Streams:
            shift, scale = model.scale_shift_table(streams["time"].float()).chunk(2, 1)
            hidden = model.norm_out(streams["hidden"].float()) * (1 + scale) + shift
            return self.finish(model.proj_out(hidden.to(self.dtype)), batch)

        return [
            Unit(("patch_embedding", "condition_embedder"), embed),
            *(Unit((f"blocks.{index}",), functools.partial(block, index)) for index in range(len(model.blocks))),
            Unit((_TABLE, "norm_out", "proj_out"), output),
        ]

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        count, width = len(batch["noisy"]), self.width
        lengths = {"hidden": batch["noisy"].shape[1], "text": batch["caption"].shape[1], "modulation": 6}
        return {name: (count, length, width) for name, length in lengths.items()} | {"time": (count, width)}

    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        noisy = self.from_tokens(batch["noisy"], batch["shape"]).transpose(1, 2)
        return self.to_tokens(model(noisy, batch["timesteps"], batch["caption"]).sample.transpose(1, 2))

    def _moments(self) -> Tensor:
        return torch.tensor([self.vae_config["latents_mean"], self.vae_config["latents_std"]])[..., None, None]

    def clean(self, latents: Tensor) -> Tensor:
        return (latents - self._moments()[0]) / self._moments()[1]

    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        return latents * self._moments()[1] + self._moments()[0]

    def first_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return torch.randn(shape[1], shape[0], *shape[2:], generator=generator).transpose(0, 1)

    @functools.cached_property
    def _rotary(self) -> Any:
        """On the host, where diffusers makes its tables in float64."""
        return WanRotaryPosEmbed(*(self.config[k] for k in ("attention_head_dim", "patch_size", "rope_max_seq_len")))

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        tokens, (cos, sin) = self.to_tokens(noisy).to(self.dtype), self._rotary(noisy.transpose(1, 2))
        return {
            "noisy": tokens,
            "caption": text["text_encoder"].to(self.dtype),
            "timesteps": timesteps.float(),
            "cos": cos.float(),
            "sin": sin.float(),
            "shape": tuple(noisy.shape[1:]),
            "parts": (tokens.shape[1],),
        }

    def embed(self, name: str, encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
        return states_without_padding(encoder, tokenizer, list(map(_cleaned, captions)), tokens)


def _cleaned(caption: str) -> str:
    """As Wan's tokenizer cleans it. diffusers' `prompt_clean` silently skips ftfy where it is absent."""
    try:
        import ftfy
    except ImportError:
        raise InputError(
            "Wan's captions are cleaned with ftfy, which is not installed. Run `pip install ftfy`."
        ) from None
    unescaped = html.unescape(html.unescape(ftfy.fix_text(caption)))
    return " ".join(unescaped.split())
