"""Write a transformers config that versions 4 and 5 of the library interpret in the same way.

transformers 5 writes new keys, such as `rope_parameters`, which version 4 silently ignores. Version 5 still reads the
old keys, so exports use those.
"""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from xbackend.libraries.quiet import quiet_transformers
from xbackend.libraries.transformers_conversion_compat import decode_special_floats

#: A table of a config.json.
_ConfigTable = dict[str, Any]

#: This key names the source's file of weights, which an export does not have.
_WEIGHTS_FILE_KEY = "transformers_weights"
#: The table of a multimodal model's config that has the language model's settings.
_TEXT_CONFIG = "text_config"
#: Version 4 has this rotary setting at the top level of a config.
_PARTIAL_KEY = "partial_rotary_factor"
#: Version 5 takes these for each other, whereas version 4 reads the one that the model was published with.
_EXPERT_COUNT_KEYS = {"num_experts", "num_local_experts", "n_routed_experts"}
#: The keys whose values are the export's own, whatever the source has.
_KEYS_OF_THE_EXPORT = {
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "rope_parameters",
    "_name_or_path",
    _WEIGHTS_FILE_KEY,
}


def write_portable_config(config: PreTrainedConfig, folder: Path, source: Mapping[str, Any] | None = None) -> None:
    """Write `folder/config.json` with version 4's keys for the data type, rotary embeddings and sliding windows.

    `source` has the values that `config` was made from. Their spelling is kept, since many models have old keys of
    their own, such as GPT-NeoX's `rotary_pct`.
    """
    values = json.loads(config.to_json_string())
    values.pop(_WEIGHTS_FILE_KEY, None)
    if values.get("dtype"):
        values["torch_dtype"] = values["dtype"]

    _respell_rope(values, config)
    if isinstance(values.get(_TEXT_CONFIG), dict):
        _respell_rope(values[_TEXT_CONFIG], config.get_text_config())
    if values.get("use_sliding_window") and values.get("layer_types"):
        values |= _convert_layer_types(values["layer_types"])
    if source is not None:
        values = _with_source_spelling(values, source, config)

    text = json.dumps(values, indent=2, sort_keys=True) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(text, encoding="utf-8")


def _with_source_spelling(values: _ConfigTable, source: Mapping[str, Any], config: PreTrainedConfig) -> _ConfigTable:
    """Return `values` with the source's own keys, unless version 5 would then read another config."""
    respelled = _overlay(values, source, config)
    with quiet_transformers():
        before = type(config).from_dict(decode_special_floats(copy.deepcopy(values)))
        after = type(config).from_dict(decode_special_floats(copy.deepcopy(respelled)))
    is_same = _has_settings(_describe_model(after), _describe_model(before))
    return respelled if is_same else values


def _describe_model(config: PreTrainedConfig) -> _ConfigTable:
    """Return a config's values, without the keys that `_respell_rope` only derives from the others."""
    text_config = config.get_text_config()
    rope = dict(getattr(text_config, "rope_parameters", None) or {})
    rope.pop("attention_factor", None)
    return text_config.to_dict() | {"rope_parameters": rope}


def _overlay(values: _ConfigTable, source: Mapping[str, Any], config: PreTrainedConfig) -> _ConfigTable:
    overlaid = dict(values)
    for alias in config.attribute_map.keys() & _EXPERT_COUNT_KEYS:
        overlaid[alias] = getattr(config, alias)
    for key, value in source.items():
        if key == _TEXT_CONFIG and isinstance(values.get(key), dict):
            overlaid[key] = _overlay(values[key], value, config.get_text_config())
        elif key not in _KEYS_OF_THE_EXPORT and key not in config.sub_configs:
            overlaid[key] = value
    return overlaid


def _respell_rope(values: _ConfigTable, config: PreTrainedConfig) -> None:
    """Give `values` version 4's rotary keys, unless version 5 would not read the same settings back from those."""
    rope_parameters = getattr(config, "rope_parameters", None)
    if not rope_parameters:
        return
    if "rope_theta" in rope_parameters:
        old_keys = _convert_rope_parameters(rope_parameters, config)
    elif config.model_type in ("gemma3_text", "gemma3n_text"):
        old_keys = _convert_rope_parameters(rope_parameters["full_attention"], config)
        old_keys["rope_local_base_freq"] = rope_parameters["sliding_attention"]["rope_theta"]
    else:
        return

    other_values = {key: value for key, value in config.to_dict().items() if key != "rope_parameters"}
    with quiet_transformers():
        read_back = type(config).from_dict(copy.deepcopy(other_values | old_keys))
    if _has_settings(read_back.rope_parameters, rope_parameters):
        # With both spellings in the file, an edit of either would reach only one version.
        values.pop("rope_parameters", None)
        values |= old_keys


def _has_settings(table: object, settings: object) -> bool:
    """Return whether `table` has every value of `settings` that is set, also in the tables inside it."""
    if not isinstance(table, dict) or not isinstance(settings, dict):
        return settings is None or table == settings
    return all(_has_settings(table.get(key), value) for key, value in settings.items() if key != "type")


def _convert_rope_parameters(rope_parameters: _ConfigTable, config: PreTrainedConfig) -> _ConfigTable:
    """Return version 5's `rope_parameters` as version 4's `rope_theta` and `rope_scaling`."""
    scaling = dict(rope_parameters)
    theta = scaling.pop("rope_theta")
    keys = {"rope_theta": theta, "rope_scaling": scaling}

    if _PARTIAL_KEY in scaling:
        keys[_PARTIAL_KEY] = scaling[_PARTIAL_KEY]

    rope_type = scaling["rope_type"]
    if "type" in scaling:
        scaling["type"] = rope_type
    if rope_type == "default":
        keys["rope_scaling"] = None
    if rope_type == "yarn" and scaling.get("factor") is None:
        scaling["factor"] = config.max_position_embeddings / scaling["original_max_position_embeddings"]
    if rope_type == "longrope":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        # Version 4 looks for the original length at the top level only, and then disregards a stated factor.
        keys["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        _, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config)
        scaling["attention_factor"] = attention_factor
    return keys


def _convert_layer_types(layer_types: list[str]) -> dict[str, int]:
    """Return `layer_types` as version 4's `max_window_layers`, the index of the first sliding-window layer.

    The result is empty if a full-attention layer follows a sliding one, which that key cannot express.
    """
    full_layers = layer_types.count("full_attention")
    if "full_attention" in layer_types[full_layers:]:
        return {}
    return {"max_window_layers": full_layers}
