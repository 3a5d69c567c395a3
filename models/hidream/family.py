"""HiDream-I1 as units over the stock diffusers model, with its flow objective."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import HiDreamImageTransformer2DModel
from diffusers.models.transformers.transformer_hidream_image import HiDreamImageFeedForwardSwiGLU
from diffusers.pipelines.hidream_image.pipeline_hidream_image import calculate_shift
from torch import Tensor

from xbackend.diffusion.family import Generation
from xbackend.errors import InputError
from xbackend.family import Batch, Kernels, Linear, Region, ShardingPlan, Streams, Unit
from xbackend.fused import FusedKernels, fuse_swiglu
from xbackend.spec.family import Config

from ..captions import token_ids
from ..denoising import ImageFamily, Noised
from ..diffusers_family import AttentionThrough
from ..patches import grid_places
from .spec import SPEC

_BLOCK = "*_stream_blocks.*.block"
_ATTENTION = f"{_BLOCK}.attn1"
_MLPS = (f"{_BLOCK}.ff_i.shared_experts", f"{_BLOCK}.ff_i.experts.*", f"{_BLOCK}.ff_t")
_CLIP_TOKENS = 218


class HiDreamFamily(ImageFamily):
    """The streams are `hidden`, `text`, the embedded `time`, and `last`.

    That is the last block's projection of Llama's states. It also starts `text`, so the input makes it.
    """

    spec = SPEC
    stock_class = HiDreamImageTransformer2DModel
    pipeline = "HiDreamImagePipeline"
    lora_targets = ("block.*",)

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        projections = [f"{_ATTENTION}.to_{name}*" for name in "qkv"]
        self.plan = ShardingPlan(
            regions=(
                Region(_ATTENTION, sequence=("norm_hidden_states", "norm_encoder_hidden_states")),
                *(Region(mlp, sequence=("x",)) for mlp in _MLPS),
            ),
            columns=tuple(map(Linear, (*projections, *(f"{mlp}.{name}" for mlp in _MLPS for name in ("w1", "w3"))))),
            rows=tuple(map(Linear, (f"{_ATTENTION}.to_out*", *(f"{mlp}.w2" for mlp in _MLPS)))),
            divided={_ATTENTION: ("heads",)},
            norms=(f"{_ATTENTION}.*_rms_norm*",),
            precise=("gate",),
            sequence=frozenset({"hidden", "text", "last", "noisy", "target", "t5", "llama", "rotary"}),
        )
        self._rotary = functools.lru_cache(maxsize=16)(self._make_rotary)

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        names = [f"double_stream_blocks.{index}" for index in range(self.config["num_layers"])]
        names += [f"single_stream_blocks.{index}" for index in range(self.config["num_single_layers"])]
        last = len(names) - 1

        def project(index: int, batch: Batch) -> Tensor:
            states: Tensor = model.caption_projection[index](batch["llama"][:, :, self.config["llama_layers"][index]])
            return states

        def embed(streams: Streams, batch: Batch) -> Streams:
            final = project(last, batch)
            return {
                "hidden": model.x_embedder(batch["noisy"]),
                "text": torch.cat([model.caption_projection[-1](batch["t5"]), final], 1),
                "last": final,
                "time": model.t_embedder(batch["timesteps"], self.dtype) + model.p_embedder(batch["pooled"]),
            }

        def block(index: int, streams: Streams, batch: Batch) -> Streams:
            layer, lengths = model.get_submodule(names[index]), [streams[name].shape[1] for name in ("hidden", "text")]
            # In eval mode the stock mixture skips idle experts, which ranks that gather weights must not disagree on.
            layer.block.ff_i.training, layer.block.ff_i.gate.training = True, False
            text = torch.cat([streams["text"], streams["last"] if index == last else project(index, batch)], 1)
            rotary = torch.cat([batch["rotary"], batch["unrotated"].expand(-1, text.shape[1], -1, -1, -1, -1)], 1)
            with AttentionThrough(functools.partial(kernels.attention, parts=batch["parts"])):
                if index < self.config["num_layers"]:
                    hidden, text = layer(streams["hidden"], None, text, streams["time"], rotary)
                else:
                    joined = layer(torch.cat([streams["hidden"], text], 1), None, None, streams["time"], rotary)
                    hidden, text = joined[:, : lengths[0]], joined[:, lengths[0] :]
            return streams | {"hidden": hidden, "text": text[:, : lengths[1]]}

        def output(streams: Streams, batch: Batch) -> Streams:
            return self.finish(model.final_layer(streams["hidden"], streams["time"]), batch)

        own = [(name, f"caption_projection.{index}")[: 1 + (index < last)] for index, name in enumerate(names)]
        return [
            Unit(
                ("x_embedder", "t_embedder", "p_embedder", *(f"caption_projection.{last + n}" for n in (0, 1))), embed
            ),
            *(Unit(modules, functools.partial(block, index)) for index, modules in enumerate(own)),
            Unit(("final_layer",), output),
        ]

    def fuse(self, model: Any, kernels: FusedKernels) -> None:
        super().fuse(model, kernels)
        for mlp in model.modules():
            if isinstance(mlp, HiDreamImageFeedForwardSwiGLU):
                fuse_swiglu(mlp, kernels, gate="w1", up="w3", down="w2")

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        (count, image), t5, llama = batch["noisy"].shape[:2], batch["t5"].shape[1], batch["llama"].shape[1]
        lengths = {"hidden": image, "text": t5 + llama, "last": llama}
        return {name: (count, length, self.width) for name, length in lengths.items()} | {"time": (count, self.width)}

    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        # Given tokens and a mask, it pads nothing to a square.
        noisy, grid = batch["noisy"], [side // self.rules.patch for side in batch["shape"][2:]]
        output: Tensor = model(
            *(noisy, batch["timesteps"], batch["t5"], batch["llama"].permute(2, 0, 1, 3), batch["pooled"]),
            *(grid_places(*grid).expand(len(noisy), -1, -1), [grid] * len(noisy), noisy.new_ones(noisy.shape[:2])),
        ).sample
        return output.permute(0, 2, 3, 1).flatten(2)

    def add_noise(self, clean: Tensor, noise: Tensor, level: float) -> Noised:
        # The target points to the data, where Flux's points to the noise.
        return Noised(torch.lerp(clean, noise, level), clean - noise, 1000 * level)

    def velocity(self, output: Tensor) -> Tensor:
        return -output

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        first, second, t5, llama = (text[name].to(self.dtype) for name in self.spec.text_encoders)
        tokens, rotary = self.to_tokens(noisy).to(self.dtype), self._rotary(*noisy.shape[3:])
        return {
            "noisy": tokens,
            "timesteps": timesteps.float(),
            "t5": t5,
            "llama": llama,
            "pooled": torch.cat([first, second], 1),
            "rotary": rotary,
            "unrotated": rotary[:, :1],
            "shape": tuple(noisy.shape[1:]),
            "parts": (tokens.shape[1], t5.shape[1], *[llama.shape[1]] * 2),
        }

    def _make_rotary(self, height: int, width: int) -> Tensor:
        # On the host, where diffusers makes it in float64.
        table: Tensor = self._empty.pe_embedder(
            grid_places(height // self.rules.patch, width // self.rules.patch)[None]
        )
        return table

    def scheduler_for(self, request: Generation) -> Any:
        scheduler = self.new_scheduler()
        shifts = (
            "mu" in inspect.signature(scheduler.set_timesteps).parameters and "UniPC" not in type(scheduler).__name__
        )
        scheduler.set_timesteps(request.steps, **{"mu": calculate_shift(self._empty.max_seq)} if shifts else {})
        return scheduler

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        (t5, llama), layers = self.config["caption_channels"], max(self.config["llama_layers"]) + 1
        # The two pooled embeddings are only ever used joined.
        shapes = (self.config["text_emb_dim"],), (0,), (tokens, t5), (tokens, layers, llama)
        return dict(zip(self.spec.text_encoders, shapes, strict=True))

    def embed(self, name: str, encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
        """CLIP's is pooled. Llama's is (tokens, layers, width)."""
        if name in ("text_encoder", "text_encoder_2"):
            tokens = min(tokens, _CLIP_TOKENS, encoder.config.max_position_embeddings)
            pooled: Tensor = encoder(token_ids(tokenizer, captions, tokens, encoder.device)[0])[0]
            return pooled
        if name == "text_encoder_4":
            # As the stock pipeline does, whatever the tokenizer's own. The transformer attends to the padding.
            tokenizer.pad_token = tokenizer.eos_token
        ids, mask = token_ids(tokenizer, captions, min(tokens, tokenizer.model_max_length), encoder.device)
        if name == "text_encoder_3":
            states: Tensor = encoder(ids, attention_mask=mask)[0]
            return states
        layers = encoder.model(ids, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states[1:]
        if len(layers) <= (deepest := max(self.config["llama_layers"])):
            raise InputError(f"the model reads {deepest + 1} layers of Llama, but text_encoder_4 has {len(layers)}.")
        return torch.stack(layers, 2)
