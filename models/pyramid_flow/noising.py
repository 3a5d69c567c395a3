"""Turns a video's cached latents into one example for pyramid flow: a noisy frame, its history, and a target.

Every random number depends only on the sample's seed and on the name of the draw, so it is the same in every layout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xbackend.data.samples import Sample
from xbackend.diffusion.noise import Draws

from ..diffusers_family import is_training_sample
from .spec import choose_history_levels
from .stages import SCHEDULE, TIMESTEPS, build_pyramid, compute_stage_endpoints

#: A run's samples train these stages in turn, so the middle stage gets half of them.
_STAGE_CYCLE = (0, 1, 1, 2)
#: The mean and the deviation of the published VAE's latents: first for a clip's first frame, then for later ones.
_LATENT_MEANS = (-0.04, -0.2343)
_LATENT_DEVIATIONS = (1.8726, 3.0986)
#: In training, the history is mixed with up to this share of noise.
_MAX_HISTORY_NOISE = 1 / 3


class NoisedClip(NamedTuple):
    """What one training sample shows the model, and what the model should predict."""

    #: The history and then the noisy frame. Each is (channels, height, width), at its own size.
    frames: list[Tensor]
    #: The velocity of the noisy frame: (1, channels, height, width).
    target: Tensor
    timestep: float


def noise_clip(sample: Sample) -> NoisedClip:
    """Choose a random frame of the sample's video, and noise it for one stage. Training also noises the history."""
    draws = Draws(sample.seed)
    latents = draws.from_posterior("latents", sample.values["latents"])
    frame = int(draws.uniform("frame") * len(latents))
    stage, sigma = _choose_stage_and_sigma(sample, draws)

    mean, deviation = get_latent_statistics(frame + 1)
    clean_levels = build_pyramid((latents[: frame + 1] - mean) / deviation)
    frame_levels = [level[frame:] for level in clean_levels]
    noise = draws.normal("noise", latents[:1].shape)
    start, end = compute_stage_endpoints(stage, frame_levels, noise)
    noisy_frame = torch.lerp(end, start, sigma)[0]

    history = [clean_levels[level][time] for time, level in enumerate(choose_history_levels(stage, frame))]
    if is_training_sample(sample):
        history = _noise_history(history, draws)
    return NoisedClip(frames=[*history, noisy_frame], target=start - end, timestep=SCHEDULE[stage].timestep(sigma))


def _choose_stage_and_sigma(sample: Sample, draws: Draws) -> tuple[int, float]:
    """Return the stage to train, and the position within it, from 1 at its noisy start to 0 at its end."""
    if sample.level is not None:
        # An evaluation sample fixes both.
        return sample.part, sample.level

    stage = _STAGE_CYCLE[sample.position % len(_STAGE_CYCLE)]
    step = int(draws.uniform("level") * TIMESTEPS)
    return stage, 1 - step / TIMESTEPS


def _noise_history(history: Sequence[Tensor], draws: Draws) -> list[Tensor]:
    """Mix some noise into the earlier frames, so that the model learns to continue from its own imperfect output."""
    share = draws.uniform("history") * _MAX_HISTORY_NOISE
    noised = []
    for time, frame in enumerate(history):
        noise = draws.normal(f"history {time}", frame.shape)
        noised.append(torch.lerp(frame, noise, share))
    return noised


def get_latent_statistics(frames: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the deviation of a clip's latent frames, each as (frames, 1, 1, 1)."""
    first_or_later = torch.arange(frames).clamp(max=1)
    mean = torch.tensor(_LATENT_MEANS)[first_or_later]
    deviation = torch.tensor(_LATENT_DEVIATIONS)[first_or_later]
    return mean.view(-1, 1, 1, 1), deviation.view(-1, 1, 1, 1)
