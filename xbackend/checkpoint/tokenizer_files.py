"""Writing a tokenizer's files, so that transformers 4 and 5 both read from them the tokenizer that a run used."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from xbackend.checkpoint.side_files import TOKENIZER_CONFIG
from xbackend.data.tokenizer import PretrainedTokenizer
from xbackend.errors import InputError
from xbackend.job.hub import read_json

#: The class that takes tokenizer.json as it is, by the name that both versions know.
GENERIC_CLASS = "PreTrainedTokenizerFast"
_OWN_MODULE = "tokenization_as_trained"
_OWN_CLASS = "AsTrainedTokenizer"
_OWN_MODULE_TEXT = f'''from transformers import {GENERIC_CLASS}


class {_OWN_CLASS}({GENERIC_CLASS}):
    """Takes tokenizer.json as it is. Loading it needs no trust_remote_code."""
'''
#: Text on which tokenizers of one vocabulary differ: in spaces, digits, contractions, case and normalisation.
_PROBES = ("Hello world, it's 1234567!", "  Two  spaces\n\n\tand I'LL wait…\r\n", "中文，é e\u0301 ﬁ 🙂 x=f(y);")  # noqa: RUF001


def tokenizer_at(location: Path | str) -> PreTrainedTokenizerBase | None:
    """As stock transformers reads it, or None if there is none that it can read."""
    try:
        tokenizer: PreTrainedTokenizerBase = PretrainedTokenizer(str(location)).stock
    except InputError:
        return None
    return tokenizer


def reads_as(folder: Path, expected: PreTrainedTokenizerBase) -> bool:
    found = tokenizer_at(folder)
    if found is None:
        return False
    attributes = ("bos_token_id", "eos_token_id", "chat_template")
    return (
        all(getattr(found, name) == getattr(expected, name) for name in attributes)
        and expected.get_vocab().items() <= found.get_vocab().items()
        and all(found.encode(text) == expected.encode(text) for text in _PROBES)
    )


def make_read_as(folder: Path, expected: PreTrainedTokenizerBase) -> None:
    """Change as little of the tokenizer's files in `folder` as makes them load as `expected`: nearly always nothing.

    Where the files name no class, transformers chooses one by the config.json beside them, which may be another now.
    """
    if reads_as(folder, expected):
        return
    settings = {}
    if (folder / TOKENIZER_CONFIG).is_file():
        settings = read_json(folder / TOKENIZER_CONFIG)
    settings["tokenizer_class"] = class_name(expected)
    write_json(folder / TOKENIZER_CONFIG, settings)
    if reads_as(folder, expected):
        return
    save_portable(expected, folder)
    if reads_as(folder, expected):
        return
    _insist_on_named_class(folder)
    if not reads_as(folder, expected):
        raise InputError(
            "transformers reads the run's tokenizer as another one beside this model's config, however its files are "
            "written. Use the model's own tokenizer, or one that has a tokenizer.json."
        )


def _insist_on_named_class(folder: Path) -> None:
    """Beside some configs, such as Qwen2's, transformers 5.27 puts the model's usual class in place of the named one.

    It does not where there is an `auto_map`. The module that this names is run only under `trust_remote_code=True`.
    """
    settings = read_json(folder / TOKENIZER_CONFIG)
    settings["auto_map"] = {"AutoTokenizer": [None, f"{_OWN_MODULE}.{_OWN_CLASS}"]}
    write_json(folder / TOKENIZER_CONFIG, settings)
    (folder / f"{_OWN_MODULE}.py").write_text(_OWN_MODULE_TEXT, encoding="utf-8")


def class_name(tokenizer: PreTrainedTokenizerBase) -> str:
    if type(tokenizer) is PreTrainedTokenizerFast:
        return GENERIC_CLASS
    return type(tokenizer).__name__


def save_portable(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """`save_pretrained`, without the names and forms that only transformers 5 reads."""
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / TOKENIZER_CONFIG)
    if tokenizer.is_fast:
        # A model's own class would replace parts of tokenizer.json with its defaults.
        settings["tokenizer_class"] = GENERIC_CLASS
        # Version 4 would add token_type_ids, which `generate` refuses.
        settings["model_input_names"] = list(tokenizer.model_input_names)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / TOKENIZER_CONFIG, settings)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
