"""StarCoder2 as units over the stock transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.starcoder2.modeling_starcoder2 import Starcoder2RotaryEmbedding
from xbackend.models.causal_lm import CausalLM

from xbackend.data.samples import Sample
from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, Streams, Unit
from xbackend.spec.family import Config

_BLOCK = "model.layers.*"


class Starcoder2Family(CausalLM):
    embedding = "model.embed_tokens"
    base_prefix = "model."

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.c_fc")
        self.plan = ShardingPlan(
            regions=(Region(f"{_BLOCK}.self_attn"), Region(f"{_BLOCK}.mlp")),
            columns=tuple(Linear(f"{_BLOCK}.{name}") for name in columns),
            rows=(Linear(f"{_BLOCK}.self_attn.o_proj"), Linear(f"{_BLOCK}.mlp.c_proj")),
            embedding=self.embedding,
            head="lm_head",
            tied=self.tied,
            sequence=frozenset({"hidden", "tokens", "labels", "cos", "sin"}),
        )
        self._rotary = Starcoder2RotaryEmbedding(self.config)

    def make_batch(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        batch = super().make_batch(samples)
        batch["cos"], batch["sin"] = self._rotary(torch.empty(0, dtype=self.dtype), batch.pop("positions"))
        return batch

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        body = model.model

        def embed(streams: Streams, batch: Batch) -> Streams:
            hidden = body.embed_tokens(batch["tokens"])
            return {"hidden": torch.nn.functional.dropout(hidden, body.embedding_dropout, body.embed_tokens.training)}

        def block(index: int) -> Unit:
            def forward(streams: Streams, batch: Batch) -> Streams:
                options = {"position_embeddings": (batch["cos"], batch["sin"]), "attention": kernels.attention}
                return {"hidden": body.layers[index](streams["hidden"], **options)}

            return Unit((f"model.layers.{index}",), forward)

        def loss(streams: Streams, batch: Batch) -> Streams:
            return {"loss": kernels.cross_entropy(model.lm_head, body.norm(streams["hidden"]), batch["labels"])}

        blocks = map(block, range(self.config.num_hidden_layers))
        return [Unit((self.embedding,), embed), *blocks, Unit(("model.norm", "lm_head"), loss)]

    def initial(self, name: str) -> Initial:
        is_matrix = not name.endswith((".bias", "norm.weight"))
        return Initial(mean=float(name.endswith("norm.weight")), std=self.config.initializer_range * is_matrix)
