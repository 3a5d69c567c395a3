"""Set the special token ids in a model's config and generation config to those of the tokenizer it was trained with.

Training ends each document with the tokenizer's EOS token, so generation must stop at that token, whatever the original
configs say. The BOS and padding ids are updated too. Configs are plain dicts here.
"""

from transformers import GenerationConfig, PreTrainedTokenizerBase

from xbackend.files.documents import DocumentTable
from xbackend.spec.family import Config

_EOS_KEY = "eos_token_id"
_BOS_AND_PAD_KEYS = ("bos_token_id", "pad_token_id")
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


def read_eos_token_ids(settings: Config) -> list[int]:
    """Return the EOS ids of a config or generation config, whose `eos_token_id` may be None, an id or a list."""
    value = settings.get(_EOS_KEY)
    if not isinstance(value, list):
        value = [value]
    return [token for token in value if isinstance(token, int)]


def derive_generation_config(config: Config) -> DocumentTable:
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
    old_eos_ids = read_eos_token_ids(generation)
    if old is None:
        old_vocabulary = {}
        ids_keep_meaning = len(old_eos_ids) != 1 or old_eos_ids == [new.eos_token_id]
    else:
        old_vocabulary = old.get_vocab()
        ids_keep_meaning = old_vocabulary.items() <= new.get_vocab().items()
    if ids_keep_meaning:
        return dict(generation)

    # EOS tokens are matched by their text. All other ids are meaningless in the new vocabulary.
    new_eos_ids = []
    for text, token in new.get_added_vocab().items():
        if old_vocabulary.get(text) in old_eos_ids:
            new_eos_ids.append(token)

    remapped = {key: value for key, value in generation.items() if key not in _OTHER_TOKEN_KEYS}
    remapped[_EOS_KEY] = _as_config_value(new_eos_ids)
    for key in _BOS_AND_PAD_KEYS:
        remapped[key] = getattr(new, key)
    return remapped


def sync_eos_token_ids(generation: Config, tokenizer: PreTrainedTokenizerBase, job_eos_ids: list[int]) -> DocumentTable:
    """Return a copy of a generation config that stops at the tokenizer's EOS token and at each of `job_eos_ids`.

    `job_eos_ids` come from the job's `model.config`. The copy is unchanged if it already has all of these ids.
    """
    current_eos_ids = read_eos_token_ids(generation)
    required_eos_ids = [token for token in (tokenizer.eos_token_id, *job_eos_ids) if token is not None]
    if set(required_eos_ids) <= set(current_eos_ids):
        return dict(generation)

    # A list of end tokens is deliberate, and is kept. A single id that is not an added token is dropped, because it is
    # probably the config class's default, such as Llama's 2.
    if len(current_eos_ids) == 1 and not _is_added_token(current_eos_ids[0], tokenizer):
        current_eos_ids = []
    kept_eos_ids = [token for token in current_eos_ids if token < len(tokenizer)]

    synced = sync_bos_and_pad_token_ids(generation, tokenizer)
    synced[_EOS_KEY] = _as_config_value([*required_eos_ids, *kept_eos_ids])
    return synced


def sync_config_token_ids(
    config: Config, tokenizer: PreTrainedTokenizerBase, generation_eos_ids: list[int]
) -> DocumentTable:
    """Return a model's config with the tokenizer's BOS and padding ids, and EOS ids that generation stops at.

    The config's own end tokens stay if they include the tokenizer's, and are all among `generation_eos_ids`.
    """
    synced = sync_bos_and_pad_token_ids(config, tokenizer)
    config_eos_ids = read_eos_token_ids(config)
    shared_eos_ids = [token for token in config_eos_ids if token in generation_eos_ids]

    if tokenizer.eos_token_id is None:
        synced[_EOS_KEY] = _as_config_value(shared_eos_ids)
    elif tokenizer.eos_token_id not in config_eos_ids or shared_eos_ids != config_eos_ids:
        synced[_EOS_KEY] = tokenizer.eos_token_id
    return synced


def sync_bos_and_pad_token_ids(settings: Config, tokenizer: PreTrainedTokenizerBase) -> DocumentTable:
    """Return a copy of a config whose start and padding tokens, where it sets them, are replaced by the tokenizer's.

    If the tokenizer has no such token (Qwen's has no start token), the config's is kept if it is an added token, and
    otherwise set to None.
    """
    synced = dict(settings)
    for key in _BOS_AND_PAD_KEYS:
        config_token = settings.get(key)
        if config_token is None:
            continue
        tokenizer_token = getattr(tokenizer, key)
        if tokenizer_token is None and _is_added_token(config_token, tokenizer):
            continue
        synced[key] = tokenizer_token
    return synced


def _is_added_token(token: int, tokenizer: PreTrainedTokenizerBase) -> bool:
    return token in tokenizer.added_tokens_decoder


def _as_config_value(tokens: list[int]) -> int | list[int] | None:
    """Deduplicate token ids and put them in a config's form: None for no id, an int for one, and a list for more."""
    distinct = list(dict.fromkeys(tokens))
    if not distinct:
        return None
    if len(distinct) == 1:
        return distinct[0]
    return distinct
