"""Workarounds that use private names or behaviour of diffusers 0.43. They are kept here to be checked on an upgrade."""

import importlib.util
import warnings
from typing import Any

from torch import Tensor

from xbackend.errors import InputError
from xbackend.family import StockModel

#: The packages that diffusers cleans captions with, by the names of their modules.
_CLEANING_PACKAGES = {"bs4": "beautifulsoup4", "ftfy": "ftfy"}


def cogvideox_fixed_positions(model: StockModel, *, frames: int, height: int, width: int) -> Tensor:
    """Return CogVideoX's sinusoidal position table, as (1, text tokens + video tokens, width).

    `frames` counts the frames of the video, and the sides are those of its latents. The only public way to the table
    is the patch embedding's `forward`, which needs whole frames. A context-parallel rank does not have them.
    """
    table: Tensor = model.patch_embed._get_positional_embeddings(height, width, frames)
    return table


def run_every_hidream_expert(block: StockModel) -> None:
    """Make a HiDream block call all of its experts, and compute no balancing loss, in training and evaluation alike.

    In evaluation mode, the stock mixture skips idle experts. Ranks that gather weights must agree on which modules run.
    diffusers has no option for either choice, and reads both from the modules' `training` flags.
    """
    mixture = block.block.ff_i
    mixture.training = True
    mixture.gate.training = False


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
