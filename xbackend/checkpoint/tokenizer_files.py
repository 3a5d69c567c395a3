"""Writing a tokenizer's files, so that transformers 4 and 5 both read from them the tokenizer that a run used.

`AutoTokenizer` picks a class from the files in a folder, and that class may override parts of tokenizer.json. Copying
the files is therefore not always enough. `ensure_tokenizer_loads_as` loads them, and edits them if tokens differ.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from xbackend.checkpoint.side_files import TOKENIZER_CONFIG
from xbackend.data.tokenizer import PretrainedTokenizer
from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import read_json

#: The class that loads tokenizer.json unchanged, by the name that transformers 4 and 5 both know.
GENERIC_CLASS = "PreTrainedTokenizerFast"
#: A module and a class for an `auto_map` to name, and the source text of that module.
_OWN_MODULE = "tokenization_as_trained"
_OWN_CLASS = "AsTrainedTokenizer"
_OWN_MODULE_TEXT = f'''from transformers import {GENERIC_CLASS}


class {_OWN_CLASS}({GENERIC_CLASS}):
    """Takes tokenizer.json as it is. Loading it needs no trust_remote_code."""
'''
#: Texts on which tokenizers of one vocabulary differ: in spaces, digits, contractions, case and normalisation.
_PROBE_TEXTS = (
    "Hello world, it's 1234567!",
    "  Two  spaces\n\n\tand I'LL wait…\r\n",
    "中文，é e\u0301 ﬁ 🙂 x=f(y);",  # noqa: RUF001
)


def try_load_tokenizer(location: Path | str) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer that stock transformers loads from a folder or a hub name, or None if it loads none."""
    try:
        tokenizer: PreTrainedTokenizerBase = PretrainedTokenizer(str(location)).stock
    except InputError:
        return None
    return tokenizer


def tokenizer_matches(folder: Path, expected: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer in `folder` behaves like `expected`.

    It must have the same BOS and EOS ids and chat template, contain every token of `expected` under the same id, and
    encode `_PROBE_TEXTS` identically. It may have additional tokens.
    """
    found = try_load_tokenizer(folder)
    if found is None:
        return False

    for attribute in ("bos_token_id", "eos_token_id", "chat_template"):
        if getattr(found, attribute) != getattr(expected, attribute):
            return False
    has_every_token = expected.get_vocab().items() <= found.get_vocab().items()
    if not has_every_token:
        return False
    return all(found.encode(text) == expected.encode(text) for text in _PROBE_TEXTS)


def ensure_tokenizer_loads_as(folder: Path, expected: PreTrainedTokenizerBase) -> None:
    """Edit the tokenizer files in `folder` until they load as a tokenizer that behaves like `expected`.

    If the files name no class, transformers chooses one from the config.json beside them, which may belong to another
    model than the tokenizer came with. Most folders need no edit. Otherwise these are tried in order:

    1. Name the class in tokenizer_config.json.
    2. Save the tokenizer again, under the generic class if it is a fast tokenizer.
    3. Add an `auto_map`, which stops transformers from overriding the named class.

    Raises InputError if none of them works.
    """
    if tokenizer_matches(folder, expected):
        return

    _set_tokenizer_class(folder, class_name(expected))
    if tokenizer_matches(folder, expected):
        return

    save_portable(expected, folder)
    if tokenizer_matches(folder, expected):
        return

    _add_auto_map(folder)
    if not tokenizer_matches(folder, expected):
        raise InputError(
            "transformers reads the run's tokenizer as another one beside this model's config, however its files are "
            "written. Use the model's own tokenizer, or one that has a tokenizer.json."
        )


def _set_tokenizer_class(folder: Path, name: str) -> None:
    """State the tokenizer's class in its config, which is created if there is none."""
    settings = read_json_if_present(folder / TOKENIZER_CONFIG)
    settings["tokenizer_class"] = name
    write_json(folder / TOKENIZER_CONFIG, settings)


def _add_auto_map(folder: Path) -> None:
    """Add an `auto_map` to the tokenizer's config, so that transformers uses the class that the config names.

    Beside some model configs, such as Qwen2's, transformers 5.27 otherwise takes the model's usual class instead. The
    module that the map names is run only under `trust_remote_code=True`.
    """
    settings = read_json(folder / TOKENIZER_CONFIG)
    settings["auto_map"] = {"AutoTokenizer": [None, f"{_OWN_MODULE}.{_OWN_CLASS}"]}
    write_json(folder / TOKENIZER_CONFIG, settings)
    (folder / f"{_OWN_MODULE}.py").write_text(_OWN_MODULE_TEXT, encoding="utf-8")


def class_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the tokenizer's class name. For the generic class, return the name that transformers 4 also knows."""
    if type(tokenizer) is PreTrainedTokenizerFast:
        return GENERIC_CLASS
    return type(tokenizer).__name__


def save_portable(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a tokenizer as `save_pretrained` does, but without the names and forms that only transformers 5 reads."""
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / TOKENIZER_CONFIG)

    if tokenizer.is_fast:
        # A model's own class would replace parts of tokenizer.json with its defaults.
        settings["tokenizer_class"] = GENERIC_CLASS
        # Version 4 would add token_type_ids, which `generate` refuses.
        settings["model_input_names"] = list(tokenizer.model_input_names)

    # Version 4 knows a list of special tokens only under its older key.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / TOKENIZER_CONFIG, settings)


def read_json_if_present(path: Path) -> DocumentTable:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    return read_json(path)


def write_json(path: Path, values: Mapping[str, object]) -> None:
    """Write a config file with the indentation that transformers uses."""
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
