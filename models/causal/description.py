"""Describes a causal language model for the checks before launch: its sizes, and the axes that it cannot take."""

import functools
import json
import math
import re

from torch import nn

from xbackend.spec.family import Config, ModelSizes

from ..engine_attention import ENGINE_ATTENTION
from ..experts.discovery import describe_experts
from .configs import fill_defaults, get_text_values
from .family import CausalFamily

#: The config's keys for the heads of attention, by their names in messages.
_HEAD_COUNTS = {
    "attention heads": re.compile(r"num_attention_heads(_per_layer)?$|^n_heads?$|^num_heads$"),
    "key/value heads": re.compile(r"num_key_value_heads$"),
    "linear-attention heads": re.compile(r"^linear_num_\w*heads$"),
}


def describe_sizes(config: Config) -> ModelSizes:
    """Return the model's sizes. Raises InputError if it cannot be trained at all."""
    return _describe_sizes_once(json.dumps(config, sort_keys=True))


@functools.cache
def _describe_sizes_once(config_json: str) -> ModelSizes:
    config = json.loads(config_json)
    family = CausalFamily(config, "fp32")
    model = family.skeleton.model
    text_config = family.config.get_text_config()
    positions = max(getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", 0), 0)
    row_inputs = [model.get_submodule(layer.pattern).in_features for layer in family.plan.rows]
    return ModelSizes(
        layers=family.skeleton.block_count,
        width=text_config.hidden_size,
        split_by_tp=_list_split_sizes(family, get_text_values(fill_defaults(config))),
        vocabulary=text_config.vocab_size,
        positions=positions,
        positions_are_learned=_has_position_table(family, positions),
        row_parallel_inputs={"inputs of row-parallel layers": math.gcd(*row_inputs)} if row_inputs else {},
        experts=describe_experts(model, family.plan.experts),
        pads_documents=not family.traits.joins_documents,
        refused_axes=_find_refused_axes(family),
    )


def _has_position_table(family: CausalFamily, positions: int) -> bool:
    """Return whether the model has an entry for each position, learned or constant, and so can take no more."""
    if not positions:
        return False
    # MPT makes its table of biases anew in each `forward`.
    if family.config.model_type == "mpt":
        return True
    if any(table.ndim > 1 and positions in table.shape for table in family.constants.values()):
        return True

    model = family.skeleton.model
    inputs = nn.ModuleList(model.get_submodule(name) for name in family.traits.structure.input_modules)
    tables = [module for module in inputs.modules() if isinstance(module, nn.Embedding)]
    # The first is the tokens' table. Some models keep two further rows for padding.
    return any(0 <= table.num_embeddings - positions <= 2 for table in tables[1:])


def _list_split_sizes(family: CausalFamily, text_values: Config) -> dict[str, int]:
    """Return what the tensor-parallel degree must divide. Of several sizes of one kind, it is their common divisor."""
    model = family.skeleton.model
    plan = family.plan
    sizes = {}
    splits_some_heads = any(not re.search("mlp|expert|feed_forward", region.pattern) for region in plan.regions)
    if splits_some_heads:
        tables = [text_values, *(text_values.get("per_layer_config") or {}).values()]
        for name, expression in _HEAD_COUNTS.items():
            counts = _collect_numbers(tables, expression)
            if counts:
                sizes[name] = math.gcd(*counts)

    features = [model.get_submodule(layer.pattern).out_features for layer in plan.columns]
    features += [model.get_submodule(layer.pattern).in_features for layer in plan.rows]
    if features:
        sizes["features of split layers"] = math.gcd(*features)
    return sizes


def _collect_numbers(tables: list[Config], expression: re.Pattern[str]) -> list[int]:
    numbers = []
    for table in tables:
        for key, value in table.items():
            if value and expression.search(key):
                numbers += value if isinstance(value, list) else [value]
    return numbers


def _find_refused_axes(family: CausalFamily) -> dict[str, str]:
    """Return the reason for each axis that the model's code rules out."""
    traits = family.traits
    plan = family.plan
    refused = {}
    if family.plan_problem:
        refused["tp"] = family.plan_problem

    if traits.is_nested:
        refused["pp"] = "its forward passes more than the hidden states from one part to the next"
    elif not traits.keeps_precision:
        refused["pp"] = "its hidden states stay in fp32 between blocks"
    elif plan.ties_blocks:
        refused["pp"] = "its blocks share weights"

    if traits.is_nested:
        refused["cp"] = refused["pp"]
    elif traits.attention != ENGINE_ATTENTION:
        refused["cp"] = "its attention is of a kind that only its own code computes"
    elif not traits.joins_documents:
        refused["cp"] = "more than attention mixes its tokens, as linear attention and state-space layers do"

    if "tp" in refused or "cp" in refused:
        refused["sequence_parallel"] = refused.get("tp") or refused["cp"]
    elif plan.gathered_outputs or plan.split_inputs:
        refused["sequence_parallel"] = "its plan gathers the output of some layers on every rank"
    elif not plan.splits_heads:
        refused["sequence_parallel"] = "its plan leaves some attention whole on every rank"
    return refused
