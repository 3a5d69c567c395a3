"""Builds miniFLUX's token sequence: the caption, the earlier frames from the oldest on, and the noisy frame.

A clip is a list of frames, each (channels, height, width) at its own size, with the noisy frame last.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xbackend.kernels.attention import Segment

from ..flux.spec import PATCH_SIDE
from ..patches import patchify

#: A function from position ids (tokens, 3) to the cosines and sines of their rotation, each (tokens, head size).
RotaryEmbedding = Callable[[Tensor], tuple[Tensor, Tensor]]


def build_sequence(
    clips: Sequence[Sequence[Tensor]], *, is_caption_token: Tensor, rotary_embedding: RotaryEmbedding, is_causal: bool
) -> dict[str, Any]:
    """Return the batch entries that lay the clips out as sequences. Shorter clips are padded at their ends.

    `is_caption_token` is (batch, caption tokens), and false at the caption's padding. The entries are:

    - `noisy`: the tokens of every frame, (batch, tokens, values per patch).
    - `position_ids`: each token's time, row and column, (batch, tokens, 3).
    - `cos` and `sin`: the rotation of each token, (batch, tokens, head size).
    - `times`: each sample's attention mask, as runs of tokens. A token attends to the runs whose `time` is not later
      than its own. A run of padding has the time None.
    - `parts`: the number of caption tokens and of frame tokens.
    - `noisy_frame_slices`: for each sample, the slice of its tokens that is the noisy frame.
    """
    clip_tokens = []
    frame_lengths = []
    for frames in clips:
        frame_tokens = [patchify(frame[None, None])[0] for frame in frames]
        clip_tokens.append(torch.cat(frame_tokens))
        frame_lengths.append([len(tokens) for tokens in frame_tokens])
    noisy = pad_sequence(clip_tokens, batch_first=True)
    batch_size, padded_length = noisy.shape[:2]

    position_ids = pad_sequence([_make_position_ids(frames) for frames in clips], batch_first=True)
    cos, sin = rotary_embedding(position_ids.flatten(0, 1))

    timeline = []
    noisy_frames = []
    for lengths, caption_mask in zip(frame_lengths, is_caption_token.tolist(), strict=True):
        clip_length = sum(lengths)
        padding = Segment(padded_length - clip_length, time=None)
        timeline.append(
            (*_make_caption_segments(caption_mask), *_make_frame_segments(lengths, is_causal=is_causal), padding)
        )
        noisy_frames.append(slice(clip_length - lengths[-1], clip_length))

    return {
        "noisy": noisy,
        "position_ids": position_ids,
        "cos": cos.view(batch_size, padded_length, -1),
        "sin": sin.view(batch_size, padded_length, -1),
        "times": tuple(timeline),
        "parts": (is_caption_token.shape[1], padded_length),
        "noisy_frame_slices": tuple(noisy_frames),
    }


def _make_position_ids(frames: Sequence[Tensor]) -> Tensor:
    """Return the time, row and column of each token of a clip, as (tokens, 3).

    Rows and columns are those of the last frame. A smaller frame's tokens get the fractions at which they lie in it.
    """
    _channels, full_height, full_width = frames[-1].shape
    ids = []
    for time, frame in enumerate(frames):
        _channels, height, width = frame.shape
        rows = _locate_patch_centres(height // PATCH_SIDE, full_height // PATCH_SIDE)
        columns = _locate_patch_centres(width // PATCH_SIDE, full_width // PATCH_SIDE)
        ids.append(torch.cartesian_prod(torch.tensor([float(time)]), rows, columns))
    return torch.cat(ids)


def _locate_patch_centres(count: int, full_count: int) -> Tensor:
    """Return where the centres of `count` patches lie along a side that has `full_count` patches at full size."""
    return (torch.arange(count) + 0.5) * full_count / count - 0.5


def _make_caption_segments(is_caption_token: Sequence[bool]) -> list[Segment]:
    """Return the caption's segments. Its tokens have the first frame's time, so that the two see each other."""
    segments = []
    for is_token, run in itertools.groupby(is_caption_token):
        length = len(list(run))
        segments.append(Segment(length, time=0 if is_token else None))
    return segments


def _make_frame_segments(lengths: Sequence[int], *, is_causal: bool) -> list[Segment]:
    """Return a segment for each frame. Without causality they all have the same time, and so see each other."""
    if not is_causal:
        return [Segment(length, time=0) for length in lengths]
    return [Segment(length, time) for time, length in enumerate(lengths)]


def apply_rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the frames' tokens in queries or keys, and leave the caption's tokens before them as they are.

    `states` is (batch, heads, caption tokens + frame tokens, head size), and the tables are (batch, frame tokens,
    head size). Neighbouring features make a pair.
    """
    caption_tokens = states.shape[2] - cos.shape[1]
    caption, frames = states.tensor_split([caption_tokens], dim=2)
    pairs = torch.unflatten(frames.float(), 3, (-1, 2))
    first, second = pairs.unbind(dim=4)

    cos_term = frames * cos[:, None]
    quarter_turned = torch.stack([-second, first], dim=4).flatten(3)
    rotated = cos_term + quarter_turned * sin[:, None]
    return torch.cat([caption, rotated.to(states.dtype)], dim=2)
