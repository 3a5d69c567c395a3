"""Set the special token ids in a model's config and generation config to those of the tokenizer it was trained with.

Training ends each document with the tokenizer's end (EOS) token, so generation must stop at that token, whatever the
original configs said. The start (BOS) and padding ids are updated too. A "special" token is one of the tokenizer's
added tokens, and any other is "ordinary". Configs are plain dicts here.
"""

from transformers import GenerationConfig, PreTrainedTokenizerBase

from xbackend.files.documents import DocumentTable
from xbackend.spec.family import Config

_END_KEY = "eos_token_id"
_START_AND_PADDING_KEYS = ("bos_token_id", "pad_token_id")
#: The other keys of a generation config that hold token ids.
_OTHER_TOKEN_KEYS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "suppress_tokens",
    "sequence_bias",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "decoder_start_token_id",
)
#: The keys of a generation config that only record where it came from.
_PROVENANCE_KEYS = {"transformers_version", "_from_model_config"}


def end_tokens(settings: Config) -> list[int]:
    """Return the end tokens of a config or a generation config, which may state none, one or a list."""
    stated = settings.get(_END_KEY)
    if not isinstance(stated, list):
        stated = [stated]
    return [token for token in stated if isinstance(token, int)]


def default_generation_config(config: Config) -> DocumentTable:
    """Return the generation config that transformers derives from `config` for a model that has no file of one."""
    generation_keys = GenerationConfig().to_dict().keys() - _PROVENANCE_KEYS
    return {key: value for key, value in config.items() if key in generation_keys and value is not None}


def remap_token_ids(
    generation: Config, old: PreTrainedTokenizerBase | None, new: PreTrainedTokenizerBase
) -> DocumentTable:
    """Convert the token ids in a generation config from the model's original tokenizer `old` to the tokenizer `new`.

    The config is unchanged if `new` only adds tokens to `old`. Otherwise end tokens are matched by their text, the
    start and padding tokens become those of `new`, and all other keys with token ids are dropped.

    `old` is None for a model that came without a tokenizer. Its config is assumed to fit `new`, unless it has a single
    end token that differs from that of `new`.
    """
    old_ends = end_tokens(generation)
    if old is None:
        old_vocabulary = {}
        ids_keep_meaning = len(old_ends) != 1 or old_ends == [new.eos_token_id]
    else:
        old_vocabulary = old.get_vocab()
        ids_keep_meaning = old_vocabulary.items() <= new.get_vocab().items()
    if ids_keep_meaning:
        return dict(generation)

    # An end token carries over by its text. No other id means anything in the new vocabulary.
    new_ends = []
    for text, token in new.get_added_vocab().items():
        if old_vocabulary.get(text) in old_ends:
            new_ends.append(token)

    remapped = {key: value for key, value in generation.items() if key not in _OTHER_TOKEN_KEYS}
    remapped[_END_KEY] = _as_config_value(new_ends)
    for key in _START_AND_PADDING_KEYS:
        remapped[key] = getattr(new, key)
    return remapped


def sync_eos_token_ids(generation: Config, tokenizer: PreTrainedTokenizerBase, job_ends: list[int]) -> DocumentTable:
    """Return a generation config that stops at the tokenizer's end token and at `job_ends`, unchanged if it did.

    `job_ends` are the end tokens that the job's `model.config` states.
    """
    stated_ends = end_tokens(generation)
    needed_ends = [token for token in (tokenizer.eos_token_id, *job_ends) if token is not None]
    if set(needed_ends) <= set(stated_ends):
        return dict(generation)

    # A list of end tokens is deliberate, and is kept. A single ordinary token is dropped, because it is probably just
    # the config class's default, such as Llama's 2.
    if len(stated_ends) == 1 and not _is_special(stated_ends[0], tokenizer):
        stated_ends = []
    kept_ends = [token for token in stated_ends if token < len(tokenizer)]

    synced = sync_bos_and_pad_token_ids(generation, tokenizer)
    synced[_END_KEY] = _as_config_value([*needed_ends, *kept_ends])
    return synced


def sync_config_token_ids(
    config: Config, tokenizer: PreTrainedTokenizerBase, generation_ends: list[int]
) -> DocumentTable:
    """Return a model's config with the tokenizer's BOS and padding ids, and EOS ids that generation stops at.

    The config's own end tokens stay if they include the tokenizer's, and are all among `generation_ends`.
    """
    synced = sync_bos_and_pad_token_ids(config, tokenizer)
    own_ends = end_tokens(config)
    shared_ends = [token for token in own_ends if token in generation_ends]

    if tokenizer.eos_token_id is None:
        synced[_END_KEY] = _as_config_value(shared_ends)
    elif tokenizer.eos_token_id not in own_ends or shared_ends != own_ends:
        synced[_END_KEY] = tokenizer.eos_token_id
    return synced


def sync_bos_and_pad_token_ids(settings: Config, tokenizer: PreTrainedTokenizerBase) -> DocumentTable:
    """Return a copy of a config whose start and padding tokens, where it sets them, are replaced by the tokenizer's.

    If the tokenizer has no such token (Qwen's has no start token), the config's is kept if it is a special token, and
    otherwise set to None.
    """
    synced = dict(settings)
    for key in _START_AND_PADDING_KEYS:
        stated_token = settings.get(key)
        if stated_token is None:
            continue
        tokenizers_token = getattr(tokenizer, key)
        if tokenizers_token is None and _is_special(stated_token, tokenizer):
            continue
        synced[key] = tokenizers_token
    return synced


def _is_special(token: int, tokenizer: PreTrainedTokenizerBase) -> bool:
    return token in tokenizer.added_tokens_decoder


def _as_config_value(tokens: list[int]) -> int | list[int] | None:
    """Return tokens without repeats, as a config states them: none as None, one as a number, and more as a list."""
    distinct = list(dict.fromkeys(tokens))
    if not distinct:
        return None
    if len(distinct) == 1:
        return distinct[0]
    return distinct
