"""Converts between a config's values and transformers' config object, for any causal language model.

A vision-language wrapper, such as Gemma 3, keeps its language model's settings in the table `text_config`. The "text
values" of a config are that table, or the config itself if it has none.
"""

import copy
import json
from collections.abc import Callable
from typing import Any, TypeAlias

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.libraries.quiet import quiet_transformers
from xbackend.libraries.transformers_conversion_compat import decode_special_floats, encode_special_floats
from xbackend.spec.family import Config

#: A config of transformers, whose attributes depend on the model type.
StockConfig: TypeAlias = Any

TEXT_CONFIG = "text_config"
#: The `_name_or_path` of a toy-sized config begins with this.
TOY_NAME = "xbackend's toy-sized copy"


def list_causal_model_types() -> list[str]:
    """Return the values of `model_type` for which the installed transformers has a causal language model."""
    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def make_stock_config(config: Config) -> StockConfig:
    """Return transformers' config object. Raises InputError if transformers refuses the values."""
    values = decode_special_floats(copy.deepcopy(dict(config)))
    try:
        with quiet_transformers():
            return AutoConfig.for_model(values.pop("model_type"), **values)
    except Exception as error:  # transformers' validators raise the errors of several libraries.
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses the model's config: {reason}") from None


def fill_defaults(config: Config) -> DocumentTable:
    """Return the config with every value that transformers would give it, in transformers' current spelling."""
    values = make_stock_config(config).to_dict()
    # JSON turns tuples into lists and numeric keys into text, as a saved config has them.
    complete: DocumentTable = json.loads(json.dumps(encode_special_floats(values)))
    return complete | {"model_type": config["model_type"]}


def get_text_values(config: Config) -> Config:
    """Return the language model's part of a config that `fill_defaults` has completed."""
    text_values: Config = config.get(TEXT_CONFIG) or config
    return text_values


def change_text_values(config: Config, change: Callable[[Config], DocumentTable]) -> DocumentTable:
    """Return a completed config whose language model's part has gone through `change`."""
    if config.get(TEXT_CONFIG):
        return {**config, TEXT_CONFIG: change(config[TEXT_CONFIG])}
    return change(config)
