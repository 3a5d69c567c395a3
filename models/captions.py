"""Runs transformers' text encoders on captions, for the `embed` methods of the diffusion families.

The padding and masking must match those of each model's diffusers pipeline, because the model was trained on those
embeddings.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

#: A text encoder of transformers, such as T5 or CLIP. Its types do not say what a call returns.
Encoder: TypeAlias = Any
#: A tokenizer of transformers.
Tokenizer: TypeAlias = Any


class TokenizedCaptions(NamedTuple):
    """The token ids and the attention mask of some captions. Both tensors are (captions, tokens)."""

    ids: Tensor
    #: 1 for a token of the caption, and 0 for padding.
    mask: Tensor


def tokenize(tokenizer: Tokenizer, captions: list[str], length: int, device: torch.device) -> TokenizedCaptions:
    """Tokenize the captions, and pad or cut each to `length` tokens."""
    encoded = tokenizer(captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return TokenizedCaptions(ids=encoded.input_ids.to(device), mask=encoded.attention_mask.to(device))


def encode_pooled(encoder: Encoder, tokenizer: Tokenizer, captions: list[str]) -> Tensor:
    """Return CLIP's pooled embedding of each caption, as (captions, width)."""
    length = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    tokenized = tokenize(tokenizer, captions, length, encoder.device)
    pooled: Tensor = encoder(tokenized.ids).pooler_output
    return pooled


def encode_unmasked(encoder: Encoder, tokenizer: Tokenizer, captions: list[str], length: int) -> Tensor:
    """Return the encoder's last hidden states, (captions, length, width), computed without an attention mask.

    The padding is attended to and keeps its states, which suits a model that was trained that way.
    """
    tokenized = tokenize(tokenizer, captions, length, encoder.device)
    states: Tensor = encoder(tokenized.ids)[0]
    return states


def encode_masked(encoder: Encoder, tokenizer: Tokenizer, captions: list[str], length: int) -> Tensor:
    """Return the encoder's last hidden states, (captions, length, width), with the padding masked and zeroed."""
    tokenized = tokenize(tokenizer, captions, length, encoder.device)
    states: Tensor = encoder(tokenized.ids, attention_mask=tokenized.mask)[0]
    is_padding = tokenized.mask[..., None] == 0
    return states.masked_fill(is_padding, 0)
