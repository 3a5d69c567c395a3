"""Generating tokens with a stock causal language model, through transformers' `generate`."""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from xbackend.errors import InputError
from xbackend.family import Decoding, StockModel, TokenGenerator
from xbackend.job.hub import read_json

from .captions import Tokenizer


class StockGenerator(TokenGenerator):
    """A model on one device. Of the generation config in the folder `assets`, only the end tokens count."""

    def __init__(self, model: StockModel, assets: Path, device: torch.device) -> None:
        self._model = model.to(device)
        self._device = device
        text_config = model.config.get_text_config()
        # A state-space model has no limit, and XLNet says so with -1.
        limit = getattr(text_config, "max_position_embeddings", None) or 0
        self.positions = limit if limit > 0 else sys.maxsize

        eos_setting = read_json(assets / "generation_config.json").get("eos_token_id")
        eos_tokens = eos_setting if isinstance(eos_setting, list) else [eos_setting]
        self.stop_tokens = [token for token in eos_tokens if token is not None]

        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(assets, trust_remote_code=False)
        self._pad_token = tokenizer.eos_token_id
        # A model's vocabulary may be padded beyond its tokenizer's.
        self._unknown_tokens = list(range(len(tokenizer), text_config.vocab_size))

    def generate(self, prompt: list[int], decoding: Decoding) -> list[int]:
        free_positions = self.positions - len(prompt)
        if free_positions < 1:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, but the model only {self.positions} positions. Shorten it."
            )

        batch = torch.tensor([prompt], device=self._device)
        output = self._model.generate(
            batch,
            attention_mask=torch.ones_like(batch),
            max_new_tokens=min(decoding.max_tokens, free_positions),
            eos_token_id=self.stop_tokens or None,
            pad_token_id=self._pad_token,
            suppress_tokens=self._unknown_tokens or None,
            **_make_decoding_options(decoding),
        )
        new_tokens: list[int] = output[0, len(prompt) :].tolist()
        return new_tokens


def _make_decoding_options(decoding: Decoding) -> dict[str, object]:
    """Return the keywords of `generate` that say how a token is chosen."""
    if not decoding.temperature:
        return {"do_sample": False}
    # transformers would otherwise draw from the 50 likeliest tokens only.
    return {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
