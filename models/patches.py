"""Between a batch of latents, (batch, frames, channels, height, width), and its tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ConvolutionAsLinear(TorchFunctionMode):
    """For a stock patch embedding that is given one patch per sample, where its convolution is a linear layer.

    A convolution over a batch of so many tiny samples is a slow case on GPUs. The stock module is still what is
    called, so the hooks that engines put on it run.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (functional.conv2d, functional.conv3d):
            return function(*args, **kwargs or {})
        patches, weight, bias = args[:3]
        assert patches.shape[1:] == weight.shape[1:], "each sample must be exactly one patch"
        embedded = functional.linear(patches.flatten(1), weight.flatten(1), bias)
        spatial_dimensions = weight.ndim - 2
        return embedded.view(*embedded.shape, *[1] * spatial_dimensions)


def patches_of(latents: Tensor, side: int = 2) -> Tensor:
    """(batch, tokens, values), frame by frame and row by row. A patch is in the order row, column, channel."""
    count, frames, channels, height, width = latents.shape
    cut = latents.reshape(count, frames, channels, height // side, side, width // side, side)
    return cut.permute(0, 1, 3, 5, 4, 6, 2).flatten(4).flatten(1, 3)


def latents_of(tokens: Tensor, shape: Sequence[int], side: int = 2) -> Tensor:
    """`shape` is one sample's."""
    frames, channels, height, width = shape
    cut = tokens.reshape(len(tokens), frames, height // side, width // side, side, side, channels)
    return cut.permute(0, 1, 6, 2, 4, 3, 5).reshape(len(tokens), *shape)


def grid_places(rows: int, columns: int) -> Tensor:
    """(tokens, 3): each is (0, row, column)."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32) for size in (1, rows, columns)))
