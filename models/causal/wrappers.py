"""Finds a language model inside the multimodal model that its config describes, which is called its wrapper here.

For some such configs, as Gemma 3's, transformers' causal language model is the wrapper itself. For others, as
Qwen3.5's, it is the text model alone, whose tensors then have other names than in the wrapper.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from xbackend.errors import InputError
from xbackend.family import StockModel
from xbackend.libraries.transformers_conversion_compat import build_without_values

from .configs import StockConfig


@dataclass(frozen=True)
class Wrapper:
    """The model that a config describes, on the meta device. It may be the language model itself."""

    model: StockModel
    #: The name in the wrapper of each of the language model's children. Empty if the two are the same model.
    child_names: Mapping[str, str]

    def rename(self, name: str) -> str:
        """Return the wrapper's name for a module or a tensor of the language model."""
        child, dot, rest = name.partition(".")
        return self.child_names.get(child, child) + dot + rest


def find_wrapper(config: StockConfig, language_model: StockModel, dtype: torch.dtype) -> Wrapper:
    """Return the model that `config` describes. `language_model` is the one that is trained, on the meta device."""
    if type(language_model.config) is type(config) or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return Wrapper(language_model, child_names={})

    try:
        wrapper = build_without_values(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config, dtype)
    except (ArithmeticError, ImportError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"transformers cannot build the whole {config.model_type} model, which an export needs: {error!r}. Check "
            "model.config, or save the language model alone and name that in model.source."
        ) from None

    child_names = {}
    for name, child in language_model.named_children():
        if child.state_dict():
            child_names[name] = _find_counterpart(wrapper, child, name)
    return Wrapper(wrapper, child_names)


def _find_counterpart(wrapper: StockModel, child: nn.Module, child_name: str) -> str:
    """Return the name of the wrapper's module that has the same tensors as a child of the language model."""
    shapes = _list_shapes(child)
    candidates = [name for name, module in wrapper.named_modules() if _list_shapes(module) == shapes]
    if len(candidates) > 1:
        # An embedding and a head can have the same tensors.
        candidates = [name for name in candidates if name.rpartition(".")[2] == child_name]
    if len(candidates) != 1:
        raise InputError(
            f"a {type(wrapper).__name__} has no single module that is the language model's {child_name}, so it could "
            "not be exported whole. Save its language model alone with transformers, and name that in model.source."
        )
    return str(candidates[0])


def _list_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}
