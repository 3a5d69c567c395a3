"""The noise schedule of pyramid flow, which denoises a frame in three stages of rising resolution.

Stage `i` works at *level* `i` of a pyramid. Each level has about twice the height and width of the one before, and the
last is the full size. This module gives each stage's range of noise, the training targets, and the transition between
stages during sampling.

Latents are (frames, channels, height, width). A *sigma* is a fraction of noise, from 1 for pure noise to 0 for none. A
*local sigma* is a position within one stage: 1 at the stage's noisy start, and 0 at its end.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from .spec import STAGES, compute_level_sizes

TIMESTEPS = 1000
#: How strongly the noise that is added between stages cancels within a 2x2 block.
_GAMMA = 1 / 3


@dataclass(frozen=True)
class PyramidStage:
    """The range of noise levels and timesteps that one stage covers."""

    start_sigma: float
    end_sigma: float
    #: The model's timesteps at the start and at the end.
    first_timestep: int
    last_timestep: int
    #: On entering this stage, the previous stage's upsampled result is multiplied by this.
    previous_scale: float
    #: On entering this stage, corrective noise is added at this scale.
    noise_scale: float

    def timestep(self, local_sigma: float) -> float:
        """Return the model's timestep for a point within the stage."""
        return self.last_timestep + local_sigma * (self.first_timestep - self.last_timestep)


class StageEndpoints(NamedTuple):
    """The latents at a stage's start and at its end. The model learns the straight line between the two."""

    start: Tensor
    end: Tensor


def _make_schedule() -> list[PyramidStage]:
    """Compute each stage's range of sigmas and timesteps, and the coefficients for entering it."""
    # The sigmas from 1 to 0 are divided equally among the stages, in whole timesteps.
    boundaries = [1 - (TIMESTEPS * stage // STAGES) / TIMESTEPS for stage in range(STAGES + 1)]

    # Upsampling repeats the noise. Restoring its independence adds more, so a stage starts above where the last ended.
    previous_scales = []
    start_sigmas = []
    lengths = []
    for upper, lower in itertools.pairwise(boundaries):
        previous_scale = 1 / (math.sqrt(1 + 1 / _GAMMA) * upper + 1 - upper)
        start_sigma = 1 - previous_scale * (1 - upper)
        previous_scales.append(previous_scale)
        start_sigmas.append(start_sigma)
        lengths.append(start_sigma - lower)
    timesteps = _divide_timesteps(lengths)

    return [
        PyramidStage(
            start_sigma=start_sigmas[stage],
            end_sigma=boundaries[stage + 1],
            first_timestep=timesteps[stage],
            last_timestep=timesteps[stage + 1],
            previous_scale=previous_scales[stage],
            noise_scale=previous_scales[stage] * boundaries[stage] / math.sqrt(_GAMMA),
        )
        for stage in range(STAGES)
    ]


def _divide_timesteps(lengths: list[float]) -> list[int]:
    """Return the timesteps at the stages' boundaries, from 1000 down to 1, in proportion to the stages' lengths."""
    distances = list(itertools.accumulate(lengths, initial=0.0))
    timesteps = []
    for distance in distances:
        elapsed = math.floor(TIMESTEPS * distance / distances[-1])
        timesteps.append(max(TIMESTEPS - elapsed, 1))
    return timesteps


SCHEDULE = _make_schedule()


def sampling_sigmas(steps: int) -> list[float]:
    """Return the local sigmas of a stage's steps: evenly spaced over those that training draws, and then 0."""
    sigmas = torch.linspace(1, 1 / TIMESTEPS, steps, dtype=torch.float64)
    return [*sigmas.tolist(), 0.0]


def build_pyramid(latents: Tensor) -> list[Tensor]:
    """Return the latents at each stage's size, smallest first. Each level is downsampled from the one above it."""
    *smaller_sizes, _full_size = compute_level_sizes(*latents.shape[2:])
    levels = [latents]
    for size in reversed(smaller_sizes):
        levels.insert(0, interpolate(levels[0], size, mode="bilinear"))
    return levels


def downsample_noise(stage: int, noise: Tensor) -> Tensor:
    """Downsample full-size noise to a stage's size, and scale it back to a variance of 1.

    An exact halving takes a gain of 2 for that. A side that was rounded up to whole patches takes less.
    """
    sizes = compute_level_sizes(*noise.shape[2:])[stage:]
    row_deviations = _compute_downsampled_deviations([height for height, _width in sizes])
    column_deviations = _compute_downsampled_deviations([width for _height, width in sizes])
    return build_pyramid(noise)[stage] / torch.outer(row_deviations, column_deviations)


def _compute_downsampled_deviations(sides: list[int]) -> Tensor:
    """Return each value's deviation after a line of unit noise is downsampled through `sides`, from last to first."""
    *smaller_sides, full_side = sides
    # Each row of this matrix follows one value of the noise into the downsampled line.
    weights = torch.eye(full_side)[None]
    for side in reversed(smaller_sides):
        weights = interpolate(weights, side, mode="linear")
    return weights[0].square().sum(dim=0).sqrt()


def compute_stage_endpoints(stage: int, clean_levels: list[Tensor], noise: Tensor) -> StageEndpoints:
    """Return the latents at a stage's start and end, from the pyramid of clean latents and full-size noise."""
    stage_noise = downsample_noise(stage, noise)
    # A stage starts from the level below its own, since that is all that the previous stage has made.
    previous_level = clean_levels[max(stage - 1, 0)]
    upsampled = interpolate(previous_level, stage_noise.shape[2:], mode="nearest")
    return StageEndpoints(
        start=torch.lerp(upsampled, stage_noise, SCHEDULE[stage].start_sigma),
        end=torch.lerp(clean_levels[stage], stage_noise, SCHEDULE[stage].end_sigma),
    )


def enter_stage(stage: int, latents: Tensor, noise: Tensor) -> Tensor:
    """Return the latents at the start of `stage`, from the previous stage's result and fresh noise of the new size."""
    # Noise that sums to zero in each 2x2 block undoes the correlation that upsampling puts into the block.
    block_means = interpolate(avg_pool2d(noise, 2), scale_factor=2, mode="nearest")
    corrective_noise = math.sqrt(1 + _GAMMA) * (noise - block_means)
    upsampled: Tensor = interpolate(latents, noise.shape[2:], mode="nearest")
    return SCHEDULE[stage].previous_scale * upsampled + SCHEDULE[stage].noise_scale * corrective_noise
