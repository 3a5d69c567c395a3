"""Adapts transformers' GPT-2 to the training engines.

The model is cut into units (the input layers, each block, and the output layers), which the engines shard and assign to
pipeline stages.
"""

import functools
import math

from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, StockModel, Streams, Unit
from xbackend.spec.family import Config

from ..causal_lm import CausalLM
from ..joined_batches import SEQUENCE_KEYS

_ATTENTION = "transformer.h.*.attn"
_MLP = "transformer.h.*.mlp"


class Gpt2Family(CausalLM):
    """GPT-2, whose linear layers store their weights as (in, out), and fuse queries, keys and values into one."""

    embedding = "transformer.wte"
    base_prefix = "transformer."

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.plan = ShardingPlan(
            regions=(Region(_ATTENTION), Region(_MLP)),
            # The column-parallel layers. `c_attn` has three parts (query, key and value), and each is split by itself.
            columns=(Linear(f"{_ATTENTION}.c_attn", parts=3, transposed=True), Linear(f"{_MLP}.c_fc", transposed=True)),
            rows=(Linear(f"{_ATTENTION}.c_proj", transposed=True), Linear(f"{_MLP}.c_proj", transposed=True)),
            embedding=self.embedding,
            head="lm_head",
            # The attention module reshapes by these attributes, so they are divided by the tensor-parallel degree.
            divided={_ATTENTION: ("split_size", "num_heads")},
            tied=self.tied,
            # Context parallelism splits these tensors along the sequence.
            sequence=SEQUENCE_KEYS | {"hidden"},
        )

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Return the input unit, a unit for each block, and the output unit, which computes the loss."""
        body = model.transformer

        def run_input(streams: Streams, batch: Batch) -> Streams:
            embedded = body.wte(batch["tokens"]) + body.wpe(batch["positions"])
            return {"hidden": body.drop(embedded)}

        def run_block(index: int, streams: Streams, batch: Batch) -> Streams:
            return {"hidden": body.h[index](streams["hidden"], attention=self.bind_attention(kernels, batch))}

        def run_output(streams: Streams, batch: Batch) -> Streams:
            hidden = body.ln_f(streams["hidden"])
            return {"loss": self.compute_loss(kernels, model.lm_head, hidden, batch)}

        units = [Unit((self.embedding, "transformer.wpe", "transformer.drop"), run_input)]
        for index in range(self.config.n_layer):
            units.append(Unit((f"transformer.h.{index}",), functools.partial(run_block, index)))
        units.append(Unit(("transformer.ln_f", "lm_head"), run_output))
        return units

    def initial(self, name: str) -> Initial:
        """Return GPT-2's initial distribution for the parameter `name`. Biases start at 0, and norm scales at 1."""
        if name.endswith(".bias"):
            return Initial()
        if ".ln_" in name:
            return Initial(mean=1.0)
        if name.endswith("c_proj.weight"):
            # GPT-2 shrinks the layers that write to the residual stream by how many there are, which is two per block.
            return Initial(std=self.config.initializer_range / math.sqrt(2 * self.config.n_layer))
        return Initial(std=self.config.initializer_range)
