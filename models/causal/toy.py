"""Shrinks the config of any causal language model to toy size, and keeps its architecture.

A key's name says what kind of size it is. Windows, chunks and soft caps shrink too, so that a sequence of a dozen
tokens reaches them as a long one reaches the real model's.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from xbackend.files.documents import DocumentTable, DocumentValue
from xbackend.spec.family import Config

from ..causal_spec import TOY_VOCABULARY
from .configs import TEXT_CONFIG, TOY_NAME, fill_defaults, get_text_values
from .layer_choice import choose_varied_layers, count_layers, keep_layers

_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "emb_dim")
_QUERY_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")

#: The kinds of size, by patterns for their keys. The first match counts.
_KINDS = {
    # With few heads, a sparse attention's index would have ties, which torch breaks by the sequence's length.
    "kept": r"_token_(id|index)$|^seed$|theta|max_position_embeddings|^n_(ctx|positions)$|max_seq_len|_length$|scalar"
    r"|^index(er)?_(n|kv)_heads$",
    "vocabulary": r"vocab",
    "state heads": r"^(mamba_n_heads|n_mamba_heads|mamba_num_heads)$",
    "state width": r"^mamba_d_ssm$",
    "double head size": r"^(qk|attention)_head_dim$",
    "head size": r"head_?dim|d_head|dim_head|head_size|kv_channels",
    "heads": r"heads?$|heads_per_layer$|num_query_groups",
    "feed-forward": r"intermediate|ffn_(dim|hidden)|^dff$|d_inner|n_inner|dim_ff|feed_forward_size",
    "active experts": r"experts_per_tok|^moe_k$|moe_top_?k|top_k_experts|^n_groups?$|num_expert_group|mamba_n_?groups",
    "active groups": r"^topk_group$|_offset$",
    "experts": r"^(n_routed|num|num_local|moe_num)_experts$",
    "period": r"_layer_period$|^decoder_sparse_step$",
    "window": r"window$|window_size|^local_attention$|attention_chunk_size",
    "rotary size": r"^rotary_dim$",
}
#: What a rank, a state size, a chunk or any other large number shrinks to.
_SMALL = 8
_WINDOW = 5
_SOFTCAP = 2.0
MIN_HEAD_SIZE = 8
_MAX_HEAD_SIZE = 64


@dataclass(frozen=True)
class _ToySizes:
    """The sizes from which the others follow, in the real model and in the toy."""

    real_width: int
    real_query_heads: int
    key_value_heads: int
    query_heads: int
    head_size: int
    #: The factor by which state-space layers widen the hidden states.
    expansion: int

    @property
    def width(self) -> int:
        return self.query_heads * self.head_size


def make_toy(config: Config, layers: int, heads: int, *, min_head_size: int = MIN_HEAD_SIZE) -> DocumentTable:
    """Return the config at toy size, with `layers` blocks and with head counts that `heads` divides."""
    complete = fill_defaults(config)
    text_values = get_text_values(complete)
    sizes = _choose_sizes(text_values, heads, min_head_size)
    toy_text = _shrink_table(_with_depth(text_values, layers), sizes)
    if not complete.get(TEXT_CONFIG):
        return toy_text | {"_name_or_path": TOY_NAME}

    # The wrapper's own values and its towers shrink to the same sizes, since a projection joins the two.
    return _shrink_table(complete, sizes) | {TEXT_CONFIG: toy_text, "_name_or_path": TOY_NAME}


def _with_depth(values: Config, layers: int) -> Config:
    if not count_layers(values):
        return values
    return keep_layers(values, choose_varied_layers(values, layers))


def _find_first(values: Config, keys: tuple[str, ...]) -> int:
    """Return the first of the `keys` that has a number, or 0."""
    for key in keys:
        if isinstance(values.get(key), int):
            return int(values[key])
    return 0


def _choose_sizes(values: Config, heads: int, min_head_size: int) -> _ToySizes:
    real_query_heads = _find_first(values, _QUERY_HEAD_KEYS)
    real_key_value_heads = values.get("num_key_value_heads") or real_query_heads
    has_grouped_queries = real_key_value_heads < real_query_heads
    return _ToySizes(
        real_width=_find_first(values, _WIDTH_KEYS),
        real_query_heads=real_query_heads,
        key_value_heads=heads,
        query_heads=2 * heads if has_grouped_queries else heads,
        head_size=_choose_head_size(values, min_head_size),
        expansion=int(values.get("mamba_expand") or values.get("expand") or 1),
    )


def _choose_head_size(values: Config, minimum: int) -> int:
    """Return the smallest head size of which the rotary embeddings turn an even number of channels."""
    factors = _list_rotary_factors(values)
    for size in range(minimum, _MAX_HEAD_SIZE, minimum):
        turned = [int(size * factor) for factor in factors]
        if all(channels > 0 and channels % 2 == 0 for channels in turned):
            return size
    return _MAX_HEAD_SIZE


def _list_rotary_factors(table: Config) -> list[float]:
    """Return every `partial_rotary_factor` of a language model's values, whose rope may differ by kind of layer."""
    factors = []
    if table.get("partial_rotary_factor"):
        factors.append(table["partial_rotary_factor"])
    for value in table.values():
        if isinstance(value, Mapping):
            factors += _list_rotary_factors(value)
    return factors


def _shrink_table(table: Config, sizes: _ToySizes) -> DocumentTable:
    toy = {key: _shrink_value(key, value, sizes) for key, value in table.items()}
    for key in ("quantization_config", "dtype"):
        toy.pop(key, None)
    if "state_size" in toy and "num_heads" in toy:
        # Mamba-2 calls the heads of its state-space layers as other models call those of attention.
        toy["num_heads"] = sizes.expansion * sizes.query_heads
    if 0 < (table.get("qk_rope_head_dim") or 0) < (table.get("head_dim") or 0) and table.get("qk_nope_head_dim"):
        # Latent attention's `head_dim` is then not its rotary part, but the sum of both its parts.
        toy["head_dim"] = 2 * sizes.head_size
    return toy


def _shrink_value(key: str, value: DocumentValue, sizes: _ToySizes) -> DocumentValue:
    if key in ("rope_parameters", "rope_scaling") and value:
        return _shrink_rope(value, sizes)
    if isinstance(value, Mapping):
        return _shrink_inner_table(value, sizes)
    if key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        return _move_into_vocabulary(value)
    if isinstance(value, list) and _classify(key) in ("feed-forward", "heads"):
        return [_shrink_value(key, entry, sizes) for entry in value]
    if "softcap" in key.replace("_", "") and value:
        return _SOFTCAP
    if type(value) is int and value > 0:
        return _shrink_number(key, value, sizes)
    return value


def _shrink_inner_table(table: Config, sizes: _ToySizes) -> DocumentTable:
    """Shrink a table inside a config. One that describes a tower gets a single layer."""
    if "model_type" not in table or not _find_first(table, _WIDTH_KEYS):
        return _shrink_table(table, sizes)

    tower_sizes = replace(sizes, real_width=_find_first(table, _WIDTH_KEYS))
    tower = _shrink_table(_with_depth(table, 1), tower_sizes)
    for key in table.keys() & {"image_size", "patch_size"}:
        tower[key] = table[key]
    if "depth" in tower:
        tower["depth"] = 1
    return tower


def _classify(key: str) -> str | None:
    for kind, pattern in _KINDS.items():
        if re.search(pattern, key):
            return kind
    return None


def _shrink_number(key: str, value: int, sizes: _ToySizes) -> int:
    kind = _classify(key)
    if kind == "kept":
        return value
    if kind == "heads":
        is_like_queries = value >= sizes.real_query_heads or "value_heads" in key.replace("key_value", "")
        return sizes.query_heads if is_like_queries else sizes.key_value_heads

    toy_values = {
        "vocabulary": min(value, TOY_VOCABULARY),
        "state heads": sizes.expansion * sizes.query_heads,
        "state width": sizes.expansion * sizes.width,
        "double head size": 2 * sizes.head_size,
        "head size": sizes.head_size,
        "feed-forward": 2 * sizes.width,
        "active experts": min(value, 2),
        "active groups": 1,
        "experts": math.lcm(_SMALL, sizes.key_value_heads) if value > 1 else 1,
        "period": min(value, 2),
        "window": _WINDOW,
        "rotary size": sizes.head_size // 2,
    }
    if kind is not None:
        return toy_values[kind]
    if "layer" in key and value < sizes.real_width and not key.endswith("layer_input"):
        return value
    if sizes.real_width and value % sizes.real_width == 0 and re.search("size|dim|width|embd|d_model", key):
        return min(value // sizes.real_width, 4) * sizes.width
    return min(value, _SMALL)


def _move_into_vocabulary(tokens: DocumentValue) -> DocumentValue:
    if isinstance(tokens, list):
        return [_move_into_vocabulary(token) for token in tokens]
    if tokens is None:
        return None
    return min(tokens, TOY_VOCABULARY - 1)


def _shrink_rope(rope: Config, sizes: _ToySizes) -> DocumentTable:
    """Shorten the lists that have an entry for each pair of rotated channels."""
    pairs = int(sizes.head_size * (rope.get("partial_rotary_factor") or 1)) // 2
    toy = dict(rope)
    for key, value in rope.items():
        if isinstance(value, Mapping):
            toy[key] = _shrink_rope(value, sizes)
        elif key in ("short_factor", "long_factor"):
            toy[key] = (value * pairs)[:pairs]
        elif key == "mrope_section":
            toy[key] = [len(range(axis, pairs, len(value))) for axis in range(len(value))]
    return toy
