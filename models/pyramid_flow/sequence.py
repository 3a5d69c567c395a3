"""miniFLUX's sequence: the text, the history from its oldest frame on, and the noisy frame, each at its own size."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xbackend.family import Batch
from xbackend.kernels.attention import Segment

from ..patches import patches_of


def places_of(frames: Sequence[Tensor]) -> Tensor:
    """(tokens, 3): time, row and column. A smaller frame's tokens stand where they lie in the last frame."""
    grids = [[side // 2 for side in frame.shape[1:]] for frame in frames]
    places = []
    for time, grid in enumerate(grids):
        axes = ((torch.arange(own) + 0.5) * full / own - 0.5 for own, full in zip(grid, grids[-1], strict=True))
        places.append(torch.cartesian_prod(torch.tensor([float(time)]), *axes))
    return torch.cat(places)


def lay_out(clips: Sequence[Sequence[Tensor]], is_word: Tensor, rotary: Any, is_causal: bool) -> dict[str, Any]:
    """For each sample's frames, (channels, height, width). Shorter samples are padded at their ends.

    `is_word` is (batch, text tokens). `rotary` makes the tables of `places`.
    """
    tokens = [[patches_of(frame[None, None])[0] for frame in frames] for frames in clips]
    noisy = pad_sequence([torch.cat(own) for own in tokens], batch_first=True)
    places = pad_sequence([places_of(frames) for frames in clips], batch_first=True)
    cos, sin = (table.view(*places.shape[:2], -1) for table in rotary(places.flatten(0, 1)))
    times = []
    for own, flags in zip(tokens, is_word.tolist(), strict=True):
        # The text has the first frame's time, so the two see each other.
        runs = [Segment(len(list(group)), 0 if flag else None) for flag, group in itertools.groupby(flags)]
        runs += [Segment(len(frame), time * is_causal) for time, frame in enumerate(own)]
        times.append((*runs, Segment(noisy.shape[1] - sum(map(len, own)), None)))
    stops = [sum(map(len, own)) for own in tokens]
    return {
        "noisy": noisy,
        "places": places,
        "cos": cos,
        "sin": sin,
        "times": tuple(times),
        "parts": (is_word.shape[1], noisy.shape[1]),
        "last": tuple(slice(stop - len(own[-1]), stop) for stop, own in zip(stops, tokens, strict=True)),
    }


def rotated(x: Tensor, batch: Batch) -> Tensor:
    """Queries or keys, (batch, heads, sequence, head size). diffusers' own would turn every sample alike."""
    text, frames = x.tensor_split([x.shape[2] - batch["cos"].shape[1]], 2)
    first, second = torch.unflatten(frames.float(), 3, (-1, 2)).unbind(4)
    turned = frames * batch["cos"][:, None] + torch.stack([-second, first], 4).flatten(3) * batch["sin"][:, None]
    return torch.cat([text, turned.to(x.dtype)], 2)
