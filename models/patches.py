"""Converts between a batch of latents, (batch, frames, channels, height, width), and its patches as tokens.

A diffusion transformer treats each small square of latents, a *patch*, as one token.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ConvolutionAsLinear(TorchFunctionMode):
    """Runs a patch embedding's convolution as a linear layer. Each sample that it is given must be a single patch.

    A convolution over a batch of so many tiny samples is a slow case on GPUs. The stock module is still what is
    called, so the hooks that engines put on it run.
    """

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function not in (functional.conv2d, functional.conv3d):
            return function(*args, **kwargs or {})

        patches, weight, bias = args[:3]
        assert patches.shape[1:] == weight.shape[1:], "each sample must be exactly one patch"
        embedded = functional.linear(patches.flatten(1), weight.flatten(1), bias)

        # The convolution would return a size of 1 in each spatial dimension.
        spatial_shape = (1,) * (weight.ndim - 2)
        return embedded.view(*embedded.shape, *spatial_shape)


def patchify(latents: Tensor, side: int = 2) -> Tensor:
    """Cut latents into square patches, and return them as (batch, tokens, values per patch).

    The tokens go frame by frame and row by row. A patch's values are in the order row, column, channel.
    """
    batch, frames, channels, height, width = latents.shape
    split = latents.reshape(batch, frames, channels, height // side, side, width // side, side)
    # (batch, frames, patch rows, patch columns, side, side, channels)
    by_patch = split.permute(0, 1, 3, 5, 4, 6, 2)
    return by_patch.flatten(4).flatten(1, 3)


def unpatchify(tokens: Tensor, shape: Sequence[int], side: int = 2) -> Tensor:
    """Undo `patchify`. `shape` is that of one sample: (frames, channels, height, width)."""
    batch = len(tokens)
    frames, channels, height, width = shape
    by_patch = tokens.reshape(batch, frames, height // side, width // side, side, side, channels)
    # (batch, frames, channels, patch rows, side, patch columns, side)
    split = by_patch.permute(0, 1, 6, 2, 4, 3, 5)
    return split.reshape(batch, *shape)


def image_position_ids(rows: int, columns: int) -> Tensor:
    """Return (0, row, column) for each patch of an image, as (tokens, 3). Rotary embeddings are made from these."""
    time = torch.zeros(1, dtype=torch.float32)
    row_ids = torch.arange(rows, dtype=torch.float32)
    column_ids = torch.arange(columns, dtype=torch.float32)
    return torch.cartesian_prod(time, row_ids, column_ids)
