"""Computes pyramid flow's loss for one sample plainly, with stock Flux, a dense mask and the published table."""

import itertools
import math
from typing import NamedTuple

import torch
from torch.nn.functional import interpolate

from xbackend.diffusion.noise import Draws


class Stage(NamedTuple):
    start_sigma: float
    end_sigma: float
    first_timestep: int
    last_timestep: int


STAGES = [Stage(1.0, 0.667, 1000, 744), Stage(0.80023995, 0.334, 744, 386), Stage(0.50074962, 0.0, 386, 1)]
#: Training goes through the stages in this order, sample by sample.
_STAGE_CYCLE = (0, 1, 1, 2)


def pyramid_loss(model, sample):
    """Return the squared error of the velocity that `model` predicts for one frame of `sample`, at one stage."""
    draws = Draws(sample.seed)
    mean, deviation = sample.values["latents"]
    latents = mean + deviation * draws.normal("latents", mean.shape)

    # The first frame has a scale and a shift of its own.
    first_frame = (latents[:1] + 0.04) / 1.8726
    later_frames = (latents[1:] + 0.2343) / 3.0986
    clean = _pyramid(torch.cat([first_frame, later_frames]))

    is_evaluation = bool(sample.level)
    if is_evaluation:
        stage_index = sample.part
        noise_share = sample.level
        corruption = 0
    else:
        stage_index = _STAGE_CYCLE[sample.position % len(_STAGE_CYCLE)]
        noise_share = 1 - int(draws.uniform("level") * 1000) / 1000
        corruption = draws.uniform("history") / 3
    stage = STAGES[stage_index]
    frame_index = int(draws.uniform("frame") * len(latents))

    # The stage leads from the noised, enlarged result of the one before it to its own, less noised result.
    noise = _noise_at(stage_index, draws.normal("noise", first_frame.shape))
    enlarged = 0
    if stage_index > 0:
        enlarged = interpolate(clean[stage_index - 1], noise.shape[1:])[frame_index]
    start = stage.start_sigma * noise + (1 - stage.start_sigma) * enlarged
    end = stage.end_sigma * noise + (1 - stage.end_sigma) * clean[stage_index][frame_index]

    frames = []
    for time in range(frame_index):
        earlier = clean[_history_level(stage_index, age=frame_index - time)][time]
        frames.append((1 - corruption) * earlier + corruption * draws.normal(f"history {time}", earlier.shape))
    frames.append(noise_share * start + (1 - noise_share) * end)

    timestep = noise_share * stage.first_timestep + (1 - noise_share) * stage.last_timestep
    target = _tokens(start - end)
    prediction = _predict(model, frames, timestep, sample.values)[-len(target) :]
    return (prediction - target).square().mean()


def _pyramid(frames):
    """Return (frames, channels, height, width) at a quarter, a half and all of its size, with even sides."""
    levels = [frames]
    for _ in range(2):
        half_size = [2 * math.ceil(side / 4) for side in levels[0].shape[2:]]
        levels.insert(0, interpolate(levels[0], half_size, mode="bilinear"))
    return levels


def _noise_at(stage_index, noise):
    """Shrink one frame of noise, (1, channels, height, width), to a stage's size, and restore its variance of 1."""
    height, width = noise.shape[2:]
    impulses = torch.eye(height * width).view(-1, 1, height, width)
    weights = _pyramid(impulses)[stage_index]
    return _pyramid(noise)[stage_index][0] / weights.square().sum(0).sqrt()


def _history_level(stage_index, age):
    """Return the level of the pyramid at which a frame is seen `age` frames later. Each older one is coarser."""
    return max(stage_index - (age - 1), 0)


def _tokens(frame):
    """Cut (channels, height, width) into 2x2 patches, as (tokens, 4 * channels) with the channels innermost."""
    patches = frame.unfold(1, 2, 2).unfold(2, 2, 2)
    return patches.permute(1, 2, 3, 4, 0).flatten(2).flatten(0, 1)


def _positions(frames):
    """Return each token's time, row and column. Rows and columns are on the grid of the last frame."""
    _, full_height, full_width = frames[-1].shape
    positions = []
    for time, frame in enumerate(frames):
        _, height, width = frame.shape
        for row, column in itertools.product(range(height // 2), range(width // 2)):
            row_on_grid = (row + 0.5) * full_height / height - 0.5
            column_on_grid = (column + 0.5) * full_width / width - 0.5
            positions.append([time, row_on_grid, column_on_grid])
    return torch.tensor(positions)


def _predict(model, frames, timestep, values):
    """Return the model's output for the tokens of all `frames`. No token attends to a later frame."""
    padded_text = values["text_encoder_2"]
    text = padded_text[padded_text.any(1)]
    positions = _positions(frames)

    times = torch.cat([torch.zeros(len(text)), positions[:, 0]])
    may_attend = times[:, None] >= times
    output = model(
        hidden_states=torch.cat([_tokens(frame) for frame in frames])[None],
        encoder_hidden_states=text[None],
        pooled_projections=values["text_encoder"][None],
        timestep=torch.tensor([timestep]) / 1000,
        img_ids=positions,
        txt_ids=torch.zeros(len(text), 3),
        joint_attention_kwargs={"attention_mask": may_attend[None, None]},
    )
    return output.sample[0]
