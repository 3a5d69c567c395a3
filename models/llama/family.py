"""Llama, Mistral, Qwen2 and Qwen3 as units over the stock transformers models."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xbackend.data.samples import Sample
from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, Streams, Unit
from xbackend.fused import FusedKernels, fuse_rms_norm, fuse_rotary, fuse_swiglu
from xbackend.spec.family import Config

from ..causal_lm import CausalLM

_ATTENTION, _MLP = "model.layers.*.self_attn", "model.layers.*.mlp"


class LlamaFamily(CausalLM):
    embedding = "model.embed_tokens"
    base_prefix = "model."

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        norms_heads = self.config.model_type == "qwen3"
        self.plan = ShardingPlan(
            regions=(Region(_ATTENTION), Region(_MLP, sequence=("x",))),
            columns=(
                *(Linear(f"{_ATTENTION}.{name}") for name in ("q_proj", "k_proj", "v_proj")),
                *(Linear(f"{_MLP}.{name}") for name in ("gate_proj", "up_proj")),
            ),
            rows=(Linear(f"{_ATTENTION}.o_proj"), Linear(f"{_MLP}.down_proj")),
            embedding=self.embedding,
            head="lm_head",
            summed=(f"{_ATTENTION}.q_norm.weight", f"{_ATTENTION}.k_norm.weight") if norms_heads else (),
            tied=self.tied,
            sequence=frozenset({"hidden", "tokens", "labels", "cos", "sin"}),
        )
        with torch.device("meta"):
            stock: Any = self.build()
        self._rotary = type(stock.model.rotary_emb)(self.config)
        self._rotary_tables = functools.lru_cache(maxsize=1)(self._make_rotary_tables)

    def _make_rotary_tables(self, length: int) -> tuple[Tensor, Tensor]:
        # Made on the host and for the whole sequence: dynamic scaling looks at the last position, which under
        # context parallelism only one rank has, and looking makes the host wait for the device.
        cos, sin = self._rotary(torch.empty(0, dtype=self.dtype), torch.arange(length).unsqueeze(0))
        return cos, sin

    def make_batch(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Has `cos` and `sin`, each (1, sequence, head size), in place of the positions."""
        batch = super().make_batch(samples)
        batch["cos"], batch["sin"] = self._rotary_tables(batch.pop("positions").shape[1])
        return batch

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        def embed(streams: Streams, batch: Batch) -> Streams:
            return {"hidden": model.model.embed_tokens(batch["tokens"])}

        def block(index: int, streams: Streams, batch: Batch) -> Streams:
            layer, rotary = model.model.layers[index], (batch["cos"], batch["sin"])
            # Each rank of a context-parallel group rotates its own positions before attention joins them.
            return {"hidden": layer(streams["hidden"], position_embeddings=rotary, attention=kernels.attention)}

        def output(streams: Streams, batch: Batch) -> Streams:
            return {"loss": kernels.cross_entropy(model.lm_head, model.model.norm(streams["hidden"]), batch["labels"])}

        layers = range(self.config.num_hidden_layers)
        return [
            Unit((self.embedding,), embed),
            *(Unit((f"model.layers.{index}",), functools.partial(block, index)) for index in layers),
            Unit(("model.norm", "lm_head"), output),
        ]

    def fuse(self, model: Any, kernels: FusedKernels) -> None:
        for norm in model.modules():
            if type(norm) is type(model.model.norm):
                fuse_rms_norm(norm, norm.variance_epsilon, kernels)
        for layer in model.model.layers:
            fuse_rotary(layer.self_attn, kernels)
            if self.config.hidden_act == "silu":
                fuse_swiglu(layer.mlp, kernels, gate="gate_proj", up="up_proj", down="down_proj")

    def initial(self, name: str) -> Initial:
        if name.endswith("norm.weight"):
            return Initial(mean=1.0)
        if name.endswith(".bias"):
            return Initial()
        pad = self.config.pad_token_id if name == f"{self.embedding}.weight" else None
        return Initial(
            std=self.config.initializer_range, zero_row=None if pad is None else pad % self.config.vocab_size
        )
