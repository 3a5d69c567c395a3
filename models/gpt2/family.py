"""GPT-2 as units over the stock transformers model."""

import functools
import math
from typing import Any

from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, Streams, Unit
from xbackend.spec.family import Config

from ..causal_lm import CausalLM

_ATTENTION, _MLP = "transformer.h.*.attn", "transformer.h.*.mlp"


class Gpt2Family(CausalLM):
    embedding = "transformer.wte"
    base_prefix = "transformer."

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.plan = ShardingPlan(
            regions=(Region(_ATTENTION), Region(_MLP)),
            columns=(Linear(f"{_ATTENTION}.c_attn", parts=3, transposed=True), Linear(f"{_MLP}.c_fc", transposed=True)),
            rows=(Linear(f"{_ATTENTION}.c_proj", transposed=True), Linear(f"{_MLP}.c_proj", transposed=True)),
            embedding=self.embedding,
            head="lm_head",
            divided={_ATTENTION: ("split_size", "num_heads")},
            tied=self.tied,
            sequence=frozenset({"hidden", "tokens", "labels", "positions"}),
        )

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        body = model.transformer

        def embed(streams: Streams, batch: Batch) -> Streams:
            return {"hidden": body.drop(body.wte(batch["tokens"]) + body.wpe(batch["positions"]))}

        def block(index: int, streams: Streams, batch: Batch) -> Streams:
            return {"hidden": body.h[index](streams["hidden"], attention=kernels.attention)}

        def output(streams: Streams, batch: Batch) -> Streams:
            return {"loss": kernels.cross_entropy(model.lm_head, body.ln_f(streams["hidden"]), batch["labels"])}

        layers = range(self.config.n_layer)
        return [
            Unit((self.embedding, "transformer.wpe", "transformer.drop"), embed),
            *(Unit((f"transformer.h.{index}",), functools.partial(block, index)) for index in layers),
            Unit(("transformer.ln_f", "lm_head"), output),
        ]

    def initial(self, name: str) -> Initial:
        if name.endswith(".bias"):
            return Initial()
        if ".ln_" in name:
            return Initial(mean=1.0)
        # GPT-2 shrinks the layers that write to the residual stream, by how many of them there are.
        writers = 2 * self.config.n_layer if name.endswith("c_proj.weight") else 1
        return Initial(std=self.config.initializer_range / math.sqrt(writers))
