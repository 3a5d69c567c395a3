"""Holds the private names of torch and diffusers that encoding uses."""

import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor

from xbackend.errors import InputError

#: The packages that diffusers cleans captions with, by the names of their modules.
_CLEANING_PACKAGES = {"bs4": "beautifulsoup4", "ftfy": "ftfy"}


def convolution_unfolds_input(inputs: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> bool:
    """Return whether the CPU would run `aten.convolution` with these arguments on an unfolded copy of its input.

    That copy has the input once for every tap of the kernel. torch makes it for small inputs, and for a dtype that
    oneDNN lacks on this processor. Only the tensors' shapes and dtypes are read.
    """
    host_inputs = torch.empty((), dtype=inputs.dtype).expand(inputs.shape)
    host_weight = torch.empty((), dtype=weight.dtype).expand(weight.shape)

    select_backend: Any = torch._C._select_conv_backend
    backend = select_backend(host_inputs, host_weight, None, *settings)
    return bool(backend.name.startswith("Slow"))


def clean_caption(caption: str) -> str:
    """Remove addresses, markup and stray punctuation from a caption, as `data.clean_captions` asks."""
    for module, package in _CLEANING_PACKAGES.items():
        if importlib.util.find_spec(module) is None:
            raise InputError(f"data.clean_captions needs {package}. Run `pip install {package}`.")

    # diffusers has this cleaning only as a method of some pipelines. It reads nothing but the class's attributes.
    from diffusers import PixArtAlphaPipeline

    pipeline_class: Any = PixArtAlphaPipeline
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Beautiful Soup remarks on a caption that looks like a file's name.

        # The pipelines, and the trainers that copy them, go over each caption twice.
        cleaned_once = pipeline_class._clean_caption(pipeline_class, caption)
        return str(pipeline_class._clean_caption(pipeline_class, cleaned_once))
