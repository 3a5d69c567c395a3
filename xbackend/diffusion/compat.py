"""The private names of torch and diffusers that encoding uses."""

import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor

from xbackend.errors import InputError

#: By module, the packages that diffusers cleans captions with.
_CLEANING_PACKAGES = {"bs4": "beautifulsoup4", "ftfy": "ftfy"}


def unfolds_its_input(inputs: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> bool:
    """Whether the CPU would run this `aten.convolution` on a copy of its input for every tap of the kernel.

    It does for small inputs, and for a type that oneDNN lacks on this processor. Only the tensors' shapes are read.
    """
    on_host = [torch.empty((), dtype=tensor.dtype).expand(tensor.shape) for tensor in (inputs, weight)]
    select: Any = torch._C._select_conv_backend
    return bool(select(*on_host, None, *settings).name.startswith("Slow"))


def clean_caption(caption: str) -> str:
    """As PixArt's pipeline and Open-Sora-Plan's trainer clean it, which both go over it twice."""
    for module, package in _CLEANING_PACKAGES.items():
        if importlib.util.find_spec(module) is None:
            raise InputError(f"data.clean_captions needs {package}. Run `pip install {package}`.")
    from diffusers import PixArtAlphaPipeline

    pipeline: Any = PixArtAlphaPipeline
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Beautiful Soup remarks on a caption that looks like a file's name.
        once = pipeline._clean_caption(pipeline, caption)
        return str(pipeline._clean_caption(pipeline, once))
