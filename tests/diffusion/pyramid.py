"""Pyramid flow's loss for one sample, written out plainly: the stock Flux model, a dense mask, the published table."""

import math

import torch
from torch.nn.functional import interpolate

from xbackend.diffusion.noise import Draws

#: Per stage: the noise at its start and end, and its first and last timestep.
STAGES = [(1.0, 0.667, 1000, 744), (0.80023995, 0.334, 744, 386), (0.50074962, 0.0, 386, 1)]


def _levels(x):
    levels = [x]
    for _ in range(2):
        size = [2 * math.ceil(side / 4) for side in levels[0].shape[2:]]
        levels.insert(0, interpolate(levels[0], size, mode="bilinear"))
    return levels


def _tokens(frame):
    return frame.unfold(1, 2, 2).unfold(2, 2, 2).permute(1, 2, 3, 4, 0).flatten(2).flatten(0, 1)


def pyramid_loss(model, sample):
    draws = Draws(sample.seed)
    mean, deviation = sample.values["latents"]
    raw = mean + deviation * draws.normal("latents", mean.shape)
    clean = _levels(torch.cat([(raw[:1] + 0.04) / 1.8726, (raw[1:] + 0.2343) / 3.0986]))
    stage = sample.part if sample.level else (0, 1, 1, 2)[sample.position % 4]
    last, ratio = int(draws.uniform("frame") * len(raw)), sample.level or 1 - int(draws.uniform("level") * 1000) / 1000
    start_sigma, end_sigma, first_timestep, last_timestep = STAGES[stage]
    shares = _levels(torch.eye(raw[0, 0].numel()).view(-1, 1, *raw.shape[2:]))[stage]
    noise = _levels(draws.normal("noise", raw[:1].shape))[stage][0] / shares.square().sum(0).sqrt()
    coarse = interpolate(clean[stage - 1], noise.shape[1:])[last] if stage else 0
    start, end = (
        start_sigma * noise + (1 - start_sigma) * coarse,
        end_sigma * noise + (1 - end_sigma) * clean[stage][last],
    )
    frames, corruption = [], 0 if sample.level else draws.uniform("history") / 3
    for time in range(last):
        frame = clean[stage if time == last - 1 else 1 if (stage, time) == (2, last - 2) else 0][time]
        frames.append((1 - corruption) * frame + corruption * draws.normal(f"history {time}", frame.shape))
    frames.append(ratio * start + (1 - ratio) * end)

    (rows, columns), text = (side // 2 for side in noise.shape[1:]), sample.values["text_encoder_2"]
    text, places = text[text.any(1)], []
    for time, (_, height, width) in enumerate(frame.shape for frame in frames):
        for row, column in torch.cartesian_prod(torch.arange(height // 2), torch.arange(width // 2)).tolist():
            places.append([time, (row + 0.5) * 2 * rows / height - 0.5, (column + 0.5) * 2 * columns / width - 0.5])
    times = torch.tensor([0] * len(text) + [place[0] for place in places])
    output = model(
        torch.cat(list(map(_tokens, frames)))[None],
        text[None],
        sample.values["text_encoder"][None],
        torch.tensor([ratio * first_timestep + (1 - ratio) * last_timestep]) / 1000,
        torch.tensor(places),
        torch.zeros(len(text), 3),
        joint_attention_kwargs={"attention_mask": (times[:, None] >= times)[None, None]},
    ).sample
    return (output[0, -rows * columns :] - _tokens(start - end)).square().mean()
