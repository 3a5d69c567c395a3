"""Running transformers' text encoders as the stock pipelines do."""

from typing import Any

import torch
from torch import Tensor


def token_ids(tokenizer: Any, captions: list[str], tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Padded or cut to `tokens`, with their mask."""
    encoded = tokenizer(captions, padding="max_length", max_length=tokens, truncation=True, return_tensors="pt")
    return encoded.input_ids.to(device), encoded.attention_mask.to(device)


def clip_pooled(encoder: Any, tokenizer: Any, captions: list[str]) -> Tensor:
    tokens = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    pooled: Tensor = encoder(token_ids(tokenizer, captions, tokens, encoder.device)[0]).pooler_output
    return pooled


def states_with_padding(encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
    """For a model that was trained with no mask: the encoder attends to the padding."""
    states: Tensor = encoder(token_ids(tokenizer, captions, tokens, encoder.device)[0])[0]
    return states


def states_without_padding(encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
    """The encoder does not attend to the padding, and its states there are zeros."""
    ids, mask = token_ids(tokenizer, captions, tokens, encoder.device)
    states: Tensor = encoder(ids, attention_mask=mask)[0]
    return states.masked_fill(mask[..., None] == 0, 0)
