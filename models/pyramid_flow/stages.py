"""The pyramid's three stages: the noise that each spans, and the way from one to the next.

Latents are (frames, channels, height, width). `place` is where a sample stands within its stage: 1 at the noisy start,
and 0 at the end.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .spec import STAGES, level_sizes

TIMESTEPS = 1000
#: How strongly the noise that is added between stages cancels within a 2x2 block.
_GAMMA = 1 / 3


@dataclass(frozen=True)
class Stage:
    start_sigma: float
    end_sigma: float
    #: The model's timesteps at the start and at the end.
    first_timestep: int
    last_timestep: int
    #: What the last stage's result is multiplied by, and the noise that is added to it.
    kept: float
    added: float

    def timestep(self, place: float) -> float:
        return self.last_timestep + place * (self.first_timestep - self.last_timestep)


def _stages() -> list[Stage]:
    raw = [1 - TIMESTEPS * stage // STAGES / TIMESTEPS for stage in range(STAGES + 1)]
    # Upsampling repeats the noise. Restoring its independence adds more, so a stage starts above the last one's end.
    kept = [1 / (math.sqrt(1 + 1 / _GAMMA) * sigma + 1 - sigma) for sigma in raw[:-1]]
    starts = [1 - share * (1 - sigma) for share, sigma in zip(kept, raw, strict=False)]
    spans = list(itertools.accumulate((start - end for start, end in zip(starts, raw[1:], strict=True)), initial=0.0))
    bounds = [max(TIMESTEPS - math.floor(TIMESTEPS * span / spans[-1]), 1) for span in spans]
    return [
        Stage(starts[s], raw[s + 1], bounds[s], bounds[s + 1], kept[s], kept[s] * raw[s] / math.sqrt(_GAMMA))
        for s in range(STAGES)
    ]


SCHEDULE = _stages()


def sampling_places(steps: int) -> list[float]:
    """Evenly spaced over the places that training draws, and then the end."""
    return [*torch.linspace(1, 1 / TIMESTEPS, steps, dtype=torch.float64).tolist(), 0.0]


def pyramid(latents: Tensor) -> list[Tensor]:
    """Each stage's size of `latents`, smallest first."""
    levels = [latents]
    for size in level_sizes(*latents.shape[2:])[-2::-1]:
        levels.insert(0, interpolate(levels[0], size, mode="bilinear"))
    return levels


def noise_at(stage: int, noise: Tensor) -> Tensor:
    """With its variance kept. An exact halving takes a gain of 2 for that, and one that was rounded up takes less."""
    deviations = []
    for sides in zip(*level_sizes(*noise.shape[2:])[stage:], strict=True):
        shares = torch.eye(sides[-1])[None]
        for side in sides[-2::-1]:
            shares = interpolate(shares, side, mode="linear")
        deviations.append(shares[0].square().sum(0).sqrt())
    return pyramid(noise)[stage] / torch.outer(*deviations)


def ends(stage: int, clean: list[Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """The latents at a stage's start and at its end, from their pyramid and the noise at full size."""
    span, own = SCHEDULE[stage], noise_at(stage, noise)
    coarse = interpolate(clean[max(stage - 1, 0)], own.shape[2:], mode="nearest")
    return torch.lerp(coarse, own, span.start_sigma), torch.lerp(clean[stage], own, span.end_sigma)


def enter(stage: int, latents: Tensor, noise: Tensor) -> Tensor:
    """The start of `stage`, from the end of the one before and plain noise of the new size."""
    block_means = interpolate(torch.nn.functional.avg_pool2d(noise, 2), scale_factor=2, mode="nearest")
    cancelling = math.sqrt(1 + _GAMMA) * (noise - block_means)
    return SCHEDULE[stage].kept * interpolate(latents, noise.shape[2:]) + SCHEDULE[stage].added * cancelling
