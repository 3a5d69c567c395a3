"""Between a batch of latents, (batch, frames, channels, height, width), and its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
