"""The base class of the families that train transformers' causal language models.

This class builds the model, makes its batches and generates text. A subclass cuts the model into pipeline units, and
supplies the sharding plan.
"""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoTokenizer

from xbackend.data.samples import IGNORED_LABEL, Sample
from xbackend.errors import InputError
from xbackend.family import Attention, Batch, Decoding, Kernels, Sampling, StockModel, TextFamily, TokenGenerator
from xbackend.libraries.portable_config import write_portable_config
from xbackend.spec.family import Config

from . import joined_batches
from .captions import Tokenizer
from .causal.configs import StockConfig, make_stock_config
from .engine_attention import ENGINE_ATTENTION
from .generation import StockGenerator

#: A saved config may ask for more results of `forward` than the logits, or for them as a tuple.
_PLAIN_OUTPUTS = {
    "return_dict": True,
    "output_router_logits": False,
    "output_hidden_states": False,
    "output_attentions": False,
}


def build_stock_model(config: StockConfig, attention: str, dtype: torch.dtype) -> StockModel:
    """Return the model that `AutoModelForCausalLM` builds, with the given attention implementation."""
    # The model writes its choice of attention into the config, so it gets a copy.
    config = copy.deepcopy(config)
    for table in (config, config.get_text_config()):
        for key, value in _PLAIN_OUTPUTS.items():
            if hasattr(table, key):
                setattr(table, key, value)
    try:
        return AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, experts_implementation="eager", dtype=dtype
        )
    except (AssertionError, ArithmeticError, AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"transformers cannot build the model: {error!r}. Check model.config.") from None


class CausalLM(TextFamily):
    """A family that predicts the next token. Its units pass on one tensor, `hidden`: (batch, sequence, width)."""

    #: The name of the token embedding in transformers' model, such as "model.embed_tokens".
    embedding: str = ""
    #: The prefix of the base model's tensors, which a file that was saved without the head leaves out.
    base_prefix: str
    peft_task = "CAUSAL_LM"
    #: Whether a token's activations are the same in every document that begins with the same tokens.
    can_share_prefixes = True

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.config = make_stock_config(config)

        #: Maps the alias of a tied parameter to the name that the parameter is stored under.
        self.tied: dict[str, str] = {}
        if getattr(self.config, "tie_word_embeddings", False):
            self.tied["lm_head.weight"] = f"{self.embedding}.weight"

    @property
    def _stock_class(self) -> StockModel:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]

    def build(self) -> StockModel:
        """Return the stock model, with its attention routed to the engine."""
        return self._build_with_attention(ENGINE_ATTENTION)

    def build_plain(self) -> StockModel:
        """Return the stock model with torch's own attention, as the reference for `xb verify`."""
        return self._build_with_attention("sdpa")

    def _build_with_attention(self, implementation: str) -> StockModel:
        return build_stock_model(self.config, implementation, self.dtype)

    def stored_names(self, name: str) -> Sequence[str]:
        """Return the names under which a pretrained file may store the parameter `name`, in order of preference.

        As in transformers, the base model's prefix may be absent or added, and a tied tensor may have either name.
        """
        aliases = [alias for alias, stored_name in self.tied.items() if stored_name == name]
        names = []
        for candidate in (name, *aliases):
            names += [candidate, candidate.removeprefix(self.base_prefix), self.base_prefix + candidate]
        return names

    def make_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Return `tokens` and `labels`, each (batch, sequence), and `positions`, which is (1, sequence).

        Samples that consist of documents are joined into one row, and the batch then also has `documents`.
        """
        if joined_batches.needs_joining(samples):
            return dict(joined_batches.join_samples(samples, share_prefixes=self.can_share_prefixes))

        tokens = np.stack([sample.values["tokens"] for sample in samples])
        labels = np.stack([sample.values["labels"] for sample in samples])
        is_padding = [sample.is_padding for sample in samples]
        labels[is_padding] = IGNORED_LABEL
        positions = torch.arange(tokens.shape[1]).unsqueeze(0)
        return {"tokens": torch.from_numpy(tokens), "labels": torch.from_numpy(labels), "positions": positions}

    def pad_batch(self, batch: Batch, multiple: int) -> Batch:
        if "documents" not in batch:
            return batch
        return joined_batches.pad_to_multiple(batch, multiple, self.plan.sequence)

    def finish_local_batch(self, batch: Batch) -> Batch:
        """Add `labelled_rows` to a joined batch. Finding them on the device would make the host wait."""
        if "documents" not in batch:
            return batch
        return {**batch, "labelled_rows": joined_batches.find_labelled_rows(batch["labels"])}

    def bind_attention(self, kernels: Kernels, batch: Batch) -> Attention:
        """Return the attention function for a block, which keeps the batch's documents apart if it has any."""
        if "documents" not in batch:
            return kernels.attention
        return functools.partial(kernels.attention, documents=batch["documents"])

    def compute_loss(self, kernels: Kernels, head: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropy of the final hidden states. For a joined batch, only labelled tokens get logits."""
        labels = batch["labels"]
        if "labelled_rows" in batch:
            hidden = hidden.index_select(1, batch["labelled_rows"])
            labels = labels.index_select(1, batch["labelled_rows"])
        return kernels.cross_entropy(head, hidden, labels)

    def loss_weight(self, batch: Batch) -> float:
        """Return the number of labels that count in the loss, by which the summed loss is later divided."""
        return float((batch["labels"] >= 0).sum())

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return {"hidden": (*batch["tokens"].shape, self.config.hidden_size)}

    def plain_loss(self, model: StockModel, batch: Batch) -> Tensor:
        """Return the summed cross-entropy from the stock model's own `forward`, as the reference for `xb verify`."""
        if "documents" in batch:
            return self.plain_document_losses(model, batch).sum()

        logits = model(batch["tokens"], use_cache=False).logits
        # Use fp64: over a large vocabulary, the CPU's fp32 softmax has more error than `xb verify` tolerates.
        logits = logits.flatten(0, 1).double()
        return nn.functional.cross_entropy(logits, batch["labels"].flatten(), reduction="sum")

    def plain_document_losses(self, model: StockModel, batch: Batch) -> Tensor:
        return joined_batches.compute_plain_losses(model, batch)

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the config.json that transformers needs to load exported weights of `dtype`."""
        config = copy.deepcopy(self.config)
        config.architectures = [self._stock_class.__name__]
        config.dtype = dtype
        write_portable_config(config, folder)

    def sample(self, weights: dict[str, Tensor], assets: Path, request: Sampling, device: torch.device) -> str:
        """Generate text with transformers' `generate`, and return the prompt together with its continuation.

        `weights` is an unsharded state dict, and `assets` is the folder of the tokenizer. Generation stops at the
        model's context length. Raises InputError if the prompt leaves no room for a new token.
        """
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(assets, trust_remote_code=False)
        # An empty prompt starts from the token that separates documents.
        prompt_tokens = tokenizer(request.prompt)["input_ids"] or [tokenizer.eos_token_id]
        decoding = Decoding(max_tokens=request.max_tokens, temperature=request.temperature, top_p=request.top_p)
        new_tokens = self.load_generator(weights, assets, device).generate(prompt_tokens, decoding)
        return str(tokenizer.decode(prompt_tokens + new_tokens, skip_special_tokens=True))

    def load_generator(self, weights: dict[str, Tensor], assets: Path, device: torch.device) -> TokenGenerator:
        model = self._stock_class.from_pretrained(None, config=self.config, state_dict=weights, dtype=self.dtype)
        return StockGenerator(model, assets, device)
