"""What transformers' language models share: batches, the loss's weight, and the way to the engine's attention."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.family import Attention, Batch, Sampling, TextFamily
from xbackend.job.hub import read_json
from xbackend.libraries.portable_config import write_portable_config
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


class CausalLM(TextFamily):
    """Next-token prediction. The one stream is `hidden`: (batch, sequence, width)."""

    #: The embedding's upstream name, and the prefix that files of the bare model leave out.
    embedding: str
    base_prefix: str
    peft_task = "CAUSAL_LM"

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        values = copy.deepcopy(dict(config))
        try:
            self.config: Any = AutoConfig.for_model(values.pop("model_type"), **values)
        except Exception as error:  # Its validators raise errors of several libraries.
            raise InputError(f"transformers refuses the model's config: {' '.join(str(error).split())}") from None
        self.tied = {"lm_head.weight": f"{self.embedding}.weight"} if self.config.tie_word_embeddings else {}

    @property
    def _stock_class(self) -> Any:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]

    def build(self) -> nn.Module:
        return self._build("xbackend")

    def build_plain(self) -> nn.Module:
        return self._build("sdpa")

    def _build(self, attention: str) -> nn.Module:
        try:
            # A copy, since the model writes its choice of attention into it.
            config = copy.deepcopy(self.config)
            model: nn.Module = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=self.dtype)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"transformers cannot build the model: {error!r}. Check model.config.") from None
        return model

    def stored_names(self, name: str) -> Sequence[str]:
        """transformers adds or removes the base model's prefix as needed, and takes either name of a tied tensor."""
        names = [name, *(other for other in self.tied if self.tied[other] == name)]
        return [form for own in names for form in (own, own.removeprefix(self.base_prefix), self.base_prefix + own)]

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

    def plain_loss(self, model: Any, batch: Batch) -> Tensor:
        logits = model(batch["tokens"], use_cache=False).logits
        # In fp64: over a real vocabulary, torch's fp32 softmax on CPU is off by more than a layout may be.
        return nn.functional.cross_entropy(logits.flatten(0, 1).double(), batch["labels"].flatten(), reduction="sum")

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(self.config)
        config.architectures, config.dtype = [self._stock_class.__name__], dtype
        write_portable_config(config, folder)

    def sample(self, weights: dict[str, Tensor], assets: Path, request: Sampling, device: torch.device) -> str:
        tokenizer: Any = AutoTokenizer.from_pretrained(assets, trust_remote_code=False)
        tokens = tokenizer(request.prompt)["input_ids"] or [tokenizer.eos_token_id]
        room = self.config.max_position_embeddings - len(tokens)
        if room < 1:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, but the model only {self.config.max_position_embeddings} "
                "positions. Shorten it."
            )
        model = self._stock_class.from_pretrained(None, config=self.config, state_dict=weights, dtype=self.dtype)
        drawn = {"do_sample": True, "temperature": request.temperature, "top_p": request.top_p, "top_k": 0}
        prompt = torch.tensor([tokens], device=device)
        output = model.to(device).generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(request.max_tokens, room),
            eos_token_id=read_json(assets / "generation_config.json").get("eos_token_id"),
            pad_token_id=tokenizer.eos_token_id,
            # A model's vocabulary may be padded beyond its tokenizer's.
            suppress_tokens=list(range(len(tokenizer), self.config.vocab_size)) or None,
            **drawn if request.temperature else {"do_sample": False},
        )
        return str(tokenizer.decode(output[0], skip_special_tokens=True))
