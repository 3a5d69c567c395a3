"""What transformers' language models share: batches, the loss's weight, and the way to the engine's attention."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.family import Attention, Batch, Family
from xbackend.spec.family import Config

IGNORED_LABEL = -100


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Stock blocks hand their unknown keywords down to here, so a unit passes `attention=` to its block."""
    output = attention(query, key, value, causal=True, window=sliding_window, scale=scaling, dropout=dropout)
    return output.transpose(1, 2), None


AttentionInterface.register("xbackend", _attention)


class CausalLM(Family):
    """Next-token prediction. The one stream is `hidden`: (batch, sequence, width)."""

    #: The embedding's upstream name, and the prefix that files of the bare model leave out.
    embedding: str
    base_prefix: str

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        values = copy.deepcopy(dict(config))
        try:
            self.config: Any = AutoConfig.for_model(values.pop("model_type"), **values)
        except Exception as error:  # Its validators raise errors of several libraries.
            raise InputError(f"transformers refuses the model's config: {' '.join(str(error).split())}") from None
        self.tied = {"lm_head.weight": f"{self.embedding}.weight"} if self.config.tie_word_embeddings else {}

    def build(self) -> nn.Module:
        try:
            model: nn.Module = AutoModelForCausalLM.from_config(
                self.config, attn_implementation="xbackend", dtype=self.dtype
            )
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"transformers cannot build the model: {error!r}. Check model.config.") from None
        return model

    def stored_names(self, name: str) -> Sequence[str]:
        return [name, name.removeprefix(self.base_prefix), *(other for other in self.tied if self.tied[other] == name)]

    def make_batch(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """`tokens` and `labels`: (batch, sequence). `positions`: (1, sequence)."""
        tokens, labels = (np.stack([sample.values[key] for sample in samples]) for key in ("tokens", "labels"))
        labels[[sample.is_padding for sample in samples]] = IGNORED_LABEL
        positions = torch.arange(tokens.shape[1]).unsqueeze(0)
        return {"tokens": torch.from_numpy(tokens), "labels": torch.from_numpy(labels), "positions": positions}

    def loss_weight(self, batch: Batch) -> float:
        return float((batch["labels"] >= 0).sum())

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return {"hidden": (*batch["tokens"].shape, self.config.hidden_size)}
