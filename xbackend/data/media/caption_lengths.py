"""Finds the captions that the model's text encoder would truncate, so that `xb check` can warn about them."""

from collections.abc import Collection

from xbackend.errors import InputError
from xbackend.job.components import fetch_component
from xbackend.job.model import ResolvedModel
from xbackend.spec.diffusion import RANDOM, DiffusionSpec, TextEncoder

#: A tokenizer adds at most this many tokens of its own: a start, an end, and a mark before the first word.
_MAX_ADDED_TOKENS = 3


def find_main_encoder(model: ResolvedModel) -> TextEncoder:
    """Return the model's first large text encoder, or its first one if none is large."""
    assert isinstance(model.family, DiffusionSpec)
    return max(model.family.text_encoders.values(), key=lambda encoder: encoder.is_large)


def find_truncated_captions(captions: Collection[str], model: ResolvedModel, tokens: int) -> set[str]:
    """Return the captions that are longer than `tokens` tokens, by the tokenizer of the main text encoder.

    The tokenizer is loaded only if some caption could be too long. Raises InputError if it then cannot be loaded.
    """
    # No token is shorter than a byte, so for short captions no tokenizer need be loaded.
    candidates = [caption for caption in captions if _count_bytes(caption) + _MAX_ADDED_TOKENS > tokens]
    if not candidates:
        return set()

    tokenizer_name = find_main_encoder(model).tokenizer
    if model.components.get(tokenizer_name) == RANDOM:
        # A random model has a token for each byte.
        return {caption for caption in candidates if _count_bytes(caption) > tokens}

    assert isinstance(model.family, DiffusionSpec)
    path = fetch_component(model.family, tokenizer_name, model.components, weights=False)

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # The parsers' and transformers' errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} cannot be loaded as a tokenizer: {cause}") from None
    return {caption for caption in candidates if len(tokenizer.encode(caption, verbose=False)) > tokens}


def _count_bytes(caption: str) -> int:
    return len(caption.encode(errors="replace"))
