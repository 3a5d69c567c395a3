"""Making a model's config and its generation config agree with its tokenizer, whose end token it was trained on."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

_END = "eos_token_id"
_START_AND_PADDING = ("bos_token_id", "pad_token_id")
#: The other keys of a generation config that hold tokens.
_OTHER_TOKEN_KEYS = (
    *("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias", "force_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id"),
)


def end_tokens(settings: Mapping[str, Any]) -> list[int]:
    """Of a config or a generation config, which may state none, one or a list."""
    stated = settings.get(_END)
    listed = stated if isinstance(stated, list) else [stated]
    return [token for token in listed if isinstance(token, int)]


def default_generation_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers generates with for a model that has no generation_config.json."""
    known = GenerationConfig().to_dict().keys() - {"transformers_version", "_from_model_config"}
    return {key: value for key, value in config.items() if key in known and value is not None}


def translated_generation_config(
    generation: Mapping[str, Any], old: PreTrainedTokenizerBase | None, new: PreTrainedTokenizerBase
) -> dict[str, Any]:
    """For a model that was made with the tokenizer `old`, and is trained with `new`.

    A model that came without a tokenizer is taken to be made for `new`, unless its one end token is another.
    """
    old_ends = end_tokens(generation)
    if old is None:
        old_vocabulary = {}
        keeps_numbers = len(old_ends) != 1 or old_ends == [new.eos_token_id]
    else:
        old_vocabulary = old.get_vocab()
        keeps_numbers = old_vocabulary.items() <= new.get_vocab().items()
    if keeps_numbers:
        return dict(generation)
    # An end token carries over by its text. No other number means anything in the new vocabulary.
    ends = [number for text, number in new.get_added_vocab().items() if old_vocabulary.get(text) in old_ends]
    translated = {key: value for key, value in generation.items() if key not in _OTHER_TOKEN_KEYS}
    translated[_END] = _one_or_list(ends)
    return translated | {key: getattr(new, key) for key in _START_AND_PADDING}


def agreeing_generation_config(
    generation: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, job_ends: list[int]
) -> dict[str, Any]:
    """Unchanged if it stops at the tokenizer's end token, and at `job_ends`, which the job's model.config states."""
    ends = end_tokens(generation)
    needed = [token for token in (tokenizer.eos_token_id, *job_ends) if token is not None]
    if set(needed) <= set(ends):
        return dict(generation)
    # A list was chosen by someone. A single ordinary token is the default of a config class, such as Llama's 2.
    if len(ends) == 1 and not _is_special(ends[0], tokenizer):
        ends = []
    kept = [token for token in ends if token < len(tokenizer)]
    return with_start_and_padding(generation, tokenizer) | {_END: _one_or_list([*needed, *kept])}


def agreeing_config(config: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, ends: list[int]) -> dict[str, Any]:
    """`ends` are the end tokens of the generation config, which may be more than the config's."""
    agreeing = with_start_and_padding(config, tokenizer)
    own_ends = end_tokens(config)
    if tokenizer.eos_token_id is None:
        agreeing[_END] = _one_or_list([token for token in own_ends if token in ends])
    elif tokenizer.eos_token_id not in own_ends or not set(own_ends) <= set(ends):
        agreeing[_END] = tokenizer.eos_token_id
    return agreeing


def with_start_and_padding(settings: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Each that is stated becomes the tokenizer's. If it has none, as Qwen's has no start, any special token stays."""
    agreeing = dict(settings)
    for key in _START_AND_PADDING:
        if settings.get(key) is None:
            continue
        if getattr(tokenizer, key) is not None or not _is_special(settings[key], tokenizer):
            agreeing[key] = getattr(tokenizer, key)
    return agreeing


def _is_special(token: int, tokenizer: PreTrainedTokenizerBase) -> bool:
    return token in tokenizer.added_tokens_decoder


def _one_or_list(tokens: list[int]) -> int | list[int] | None:
    distinct = list(dict.fromkeys(tokens))
    if len(distinct) == 1:
        return distinct[0]
    return distinct or None
