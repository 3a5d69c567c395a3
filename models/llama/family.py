"""Adapts transformers' Llama, Mistral, Qwen2 and Qwen3 to the training engines.

The model is cut into units (the input layers, each block, and the output layers), which the engines shard and assign to
pipeline stages.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xbackend.data.samples import Sample
from xbackend.family import Batch, Initial, Kernels, Linear, Region, ShardingPlan, StockModel, Streams, Unit
from xbackend.fused import FusedKernels, fuse_rms_norm, fuse_rotary, fuse_swiglu
from xbackend.spec.family import Config

from ..causal_lm import CausalLM
from ..joined_batches import SEQUENCE_KEYS, split_into_documents

_ATTENTION = "model.layers.*.self_attn"
_MLP = "model.layers.*.mlp"
#: The kinds of rope scaling whose frequencies depend on the length of the sequence.
_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


class LlamaFamily(CausalLM):
    """The family of Llama, and of the models that have the same modules under the same names."""

    embedding = "model.embed_tokens"
    base_prefix = "model."

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.plan = self._make_sharding_plan()

        with torch.device("meta"):
            meta_model: StockModel = self.build()
        rotary_class = type(meta_model.model.rotary_emb)
        self._rotary_embedding = rotary_class(self.config)
        self._rotary_tables = functools.lru_cache(maxsize=1)(self._make_rotary_tables)
        self._rope_depends_on_length = self._rotary_embedding.rope_type in _LENGTH_DEPENDENT_ROPE_TYPES
        self.can_share_prefixes = not self._rope_depends_on_length

    def _make_sharding_plan(self) -> ShardingPlan:
        """Return the plan for tensor and context parallelism, as patterns over module names."""
        per_head_norms: tuple[str, ...] = ()
        if self.config.model_type == "qwen3":
            per_head_norms = (f"{_ATTENTION}.q_norm.weight", f"{_ATTENTION}.k_norm.weight")
        return ShardingPlan(
            regions=(Region(_ATTENTION), Region(_MLP, sequence=("x",))),
            columns=(
                Linear(f"{_ATTENTION}.q_proj"),
                Linear(f"{_ATTENTION}.k_proj"),
                Linear(f"{_ATTENTION}.v_proj"),
                Linear(f"{_MLP}.gate_proj"),
                Linear(f"{_MLP}.up_proj"),
            ),
            rows=(Linear(f"{_ATTENTION}.o_proj"), Linear(f"{_MLP}.down_proj")),
            embedding=self.embedding,
            head="lm_head",
            # Each rank applies these norms to its own heads only, so their gradients are summed over the ranks.
            summed=per_head_norms,
            tied=self.tied,
            # Context parallelism splits these tensors along the sequence.
            sequence=SEQUENCE_KEYS | {"hidden", "cos", "sin"},
        )

    def _make_rotary_tables(self, length: int) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines for a sequence, each (1, length, head size).

        The tables are computed on the host for the whole sequence, because dynamic rope scaling reads the last
        position. Only one context-parallel rank has that position, and reading it on the device would force a sync.
        """
        dtype_example = torch.empty(0, dtype=self.dtype)
        positions = torch.arange(length).unsqueeze(0)
        cos, sin = self._rotary_embedding(dtype_example, positions)
        return cos, sin

    def _make_joined_rotary_tables(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines for a joined batch, as each of its documents would have them alone."""
        dtype_example = torch.empty(0, dtype=self.dtype)
        if not self._rope_depends_on_length:
            cos, sin = self._rotary_embedding(dtype_example, batch["positions"])
            return cos, sin

        cosines = []
        sines = []
        for document in split_into_documents(batch):
            # The module remembers the longest sequence that it has seen, so each document gets a new copy.
            cos, sin = copy.deepcopy(self._rotary_embedding)(dtype_example, document.positions)
            cosines.append(cos)
            sines.append(sin)
        return torch.cat(cosines, dim=1), torch.cat(sines, dim=1)

    def make_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Return the base class's batch with the rotary tables `cos` and `sin`, each (1, sequence, head size)."""
        batch = super().make_batch(samples)
        if "documents" in batch:
            cos, sin = self._make_joined_rotary_tables(batch)
        else:
            positions = batch.pop("positions")
            cos, sin = self._rotary_tables(positions.shape[1])
        return batch | {"cos": cos, "sin": sin}

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Return the input unit, a unit for each block, and the output unit, which computes the loss."""
        body = model.model

        def run_input(streams: Streams, batch: Batch) -> Streams:
            return {"hidden": body.embed_tokens(batch["tokens"])}

        def run_block(index: int, streams: Streams, batch: Batch) -> Streams:
            # Each rank of a context-parallel group rotates its own positions before attention joins them.
            rotary = (batch["cos"], batch["sin"])
            attention = self.bind_attention(kernels, batch)
            return {"hidden": body.layers[index](streams["hidden"], position_embeddings=rotary, attention=attention)}

        def run_output(streams: Streams, batch: Batch) -> Streams:
            hidden = body.norm(streams["hidden"])
            return {"loss": self.compute_loss(kernels, model.lm_head, hidden, batch)}

        units = [Unit((self.embedding,), run_input)]
        for index in range(self.config.num_hidden_layers):
            units.append(Unit((f"model.layers.{index}",), functools.partial(run_block, index)))
        units.append(Unit(("model.norm", "lm_head"), run_output))
        return units

    def fuse(self, model: StockModel, kernels: FusedKernels) -> None:
        """Install the platform's fused kernels for RMS norm, rotary embedding and SwiGLU, where it has them."""
        norm_class = type(model.model.norm)
        for module in model.modules():
            if type(module) is norm_class:
                fuse_rms_norm(module, module.variance_epsilon, kernels)

        for layer in model.model.layers:
            fuse_rotary(layer.self_attn, kernels)
            if self.config.hidden_act == "silu":
                fuse_swiglu(layer.mlp, kernels, gate="gate_proj", up="up_proj", down="down_proj")

    def initial(self, name: str) -> Initial:
        """Return the initial distribution for the parameter `name`. Biases and the padding token's row start at 0."""
        if name.endswith("norm.weight"):
            return Initial(mean=1.0)
        if name.endswith(".bias"):
            return Initial()
        if name == f"{self.embedding}.weight" and self.config.pad_token_id is not None:
            # A negative id counts from the end of the vocabulary.
            padding_row = self.config.pad_token_id % self.config.vocab_size
            return Initial(std=self.config.initializer_range, zero_row=padding_row)
        return Initial(std=self.config.initializer_range)
