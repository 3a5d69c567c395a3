"""Makes the smallest toy-sized config that has every kind of module of the real model.

A comparison at toy size says nothing about a kind of layer that the toy lacks.
"""

import itertools

import torch

from xbackend.errors import InputError
from xbackend.spec.family import Config

from ..causal_lm import build_stock_model
from .configs import TOY_NAME, fill_defaults, get_text_values, make_stock_config
from .layer_choice import count_layers
from .structure import to_pattern
from .toy import MIN_HEAD_SIZE, make_toy
from .values import without_dropout

#: Two ranks can split the toy's heads, and four its layers.
_HEADS = 2
_DEPTHS = (4, 8)
#: Marks such a config, which is its own toy.
_FAITHFUL_NAME = f"{TOY_NAME}, with every kind of module"
_HEAD_SIZES = (MIN_HEAD_SIZE, 2 * MIN_HEAD_SIZE)


def make_faithful_toy(config: Config) -> Config:
    """Return a toy-sized config without dropout. Raises InputError if none has all of the model's modules."""
    if config.get("_name_or_path") == _FAITHFUL_NAME:
        return config
    if make_stock_config(config).is_encoder_decoder:
        raise InputError("it is an encoder-decoder model")

    real_modules = _list_kinds_of_module(config)
    real_depth = count_layers(get_text_values(fill_defaults(config)))
    problem = None
    for head_size, depth in itertools.product(_HEAD_SIZES, (*_DEPTHS, real_depth)):
        try:
            toy = without_dropout(make_toy(config, layers=depth, heads=_HEADS, min_head_size=head_size))
            missing = real_modules - _list_kinds_of_module(toy)
        except InputError as error:
            # Some configs are valid only at certain sizes.
            problem = str(error)
            continue
        if not missing:
            return toy | {"_name_or_path": _FAITHFUL_NAME}
        problem = f"it lacks {min(missing)}"
    raise InputError(f"it cannot be checked, since no toy-sized copy is like it: {problem}")


def _list_kinds_of_module(config: Config) -> set[str]:
    """Return the text model's modules by name and class, and its shared weights, with `*` for every number."""
    with torch.device("meta"):
        model = build_stock_model(make_stock_config(config), "eager", torch.float32)
    decoder = model.get_decoder()
    kinds = {f"{to_pattern(name)} ({type(module).__name__})" for name, module in decoder.named_modules()}

    first_names = dict(decoder.named_parameters())
    for name, _ in decoder.named_parameters(remove_duplicate=False):
        if name not in first_names:
            kinds.add(f"{to_pattern(name)} (shared)")
    return kinds
