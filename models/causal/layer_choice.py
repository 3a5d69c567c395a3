"""Makes the config of a model that has only some of another model's layers.

transformers' configs say in four ways which layer is of which kind: a list with an entry for each layer, a list of
layer numbers, a number of first or last layers, and a table by layer number.
"""

import json
import re
from collections.abc import Sequence

from xbackend.files.documents import DocumentTable, DocumentValue
from xbackend.spec.family import Config

#: The keys that may hold the number of layers, in order of preference.
DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
#: Lists of layer numbers.
_NUMBER_LISTS = re.compile(
    r"(_layer_ids|_layer_indices|_attn_idxs|mlp_only_layers|moe_layers|cross_attention_layers|index_layers)$"
)
#: Numbers below which layers are of another kind.
_FIRST_LAYER_COUNTS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers", "moe_layer_start_index")
#: The number of last layers that are of another kind.
_LAST_LAYER_COUNT = "num_kv_shared_layers"
#: The number of the last layer that is of one kind.
_LAST_LAYER_NUMBER = "moe_layer_end_index"
_TABLE_BY_NUMBER = "per_layer_config"
#: GPT-Neo's kinds of layer, as pairs of a pattern and a number of repeats.
_REPEATED_PATTERNS = "attention_types"


def count_layers(values: Config) -> int:
    """Return the number of layers in a language model's values, or 0 if they do not say."""
    for key in DEPTH_KEYS:
        if values.get(key):
            return int(values[key])
    return len(values.get("layers_block_type") or ())


def keep_layers(values: Config, kept: Sequence[int]) -> DocumentTable:
    """Return the values of a model whose layers are the layers `kept` of this one. `kept` is in rising order."""
    depth = count_layers(values)
    changed = {key: _keep_in_value(key, value, kept, depth) for key, value in values.items()}
    if _REPEATED_PATTERNS in changed:
        changed[_REPEATED_PATTERNS] = [[changed["attention_layers"], 1]]
    return changed


def _keep_in_value(key: str, value: DocumentValue, kept: Sequence[int], depth: int) -> DocumentValue:
    if value is None:
        return None
    if key in DEPTH_KEYS and value == depth:
        return len(kept)
    if key in _FIRST_LAYER_COUNTS:
        return sum(number < value for number in kept)
    if key == _LAST_LAYER_COUNT:
        return sum(number >= depth - value for number in kept)
    if key == _LAST_LAYER_NUMBER and value >= 0:
        return sum(number <= value for number in kept) - 1
    if key == _TABLE_BY_NUMBER:
        by_number = {int(number): settings for number, settings in value.items()}
        return {str(new): by_number[old] for new, old in enumerate(kept) if old in by_number}
    if isinstance(value, list) and _NUMBER_LISTS.search(key):
        return [new for new, old in enumerate(kept) if old in value]
    if _has_entry_per_layer(key, value, depth):
        return [value[number] for number in kept]
    return value


def _has_entry_per_layer(key: str, value: DocumentValue, depth: int) -> bool:
    is_about_something_else = key.endswith(("_token_id", "_multipliers", "_limit", "architectures"))
    return isinstance(value, list) and len(value) == depth and not is_about_something_else


def choose_varied_layers(values: Config, count: int) -> list[int]:
    """Return the numbers of `count` layers, in order, among which as many kinds of layer occur as possible.

    Layers are repeated if the model has fewer than `count`.
    """
    depth = count_layers(values)
    first_of_kind: dict[str, int] = {}
    for number in range(depth):
        first_of_kind.setdefault(_describe_layer(values, number), number)

    chosen = list(first_of_kind.values())[:count]
    # Some models require their last layer to be of one kind.
    others = [number for number in (depth - 1, *range(depth - 1)) if number not in chosen]
    chosen += others[: count - len(chosen)]
    while len(chosen) < count:
        chosen.append(len(chosen) % depth)
    return sorted(chosen)


def _describe_layer(values: Config, number: int) -> str:
    """Return a text that two layers share if the config gives them the same settings."""
    return json.dumps(keep_layers(values, [number]), sort_keys=True)
