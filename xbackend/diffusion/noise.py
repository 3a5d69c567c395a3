"""All that is random about a diffusion sample. It follows from the sample's seed, and never from a rank or a device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from xbackend.job.diffusion_tables import Diffusion
from xbackend.seeds import derive_seed


@dataclass(frozen=True)
class Draws:
    """Each purpose has a stream of its own, so that turning one setting on changes no other draw."""

    seed: int

    def uniform(self, purpose: str) -> float:
        """Between 0 and 1, and never either."""
        return ((derive_seed(self.seed, purpose) >> 11) + 0.5) / 2**52

    def normal(self, purpose: str, shape: Sequence[int]) -> Tensor:
        # NumPy's, because torch draws other normal numbers on ARM hosts than on x86.
        generator = np.random.Generator(np.random.PCG64(derive_seed(self.seed, purpose)))
        return torch.from_numpy(generator.standard_normal(tuple(shape), dtype=np.float32))

    def from_posterior(self, purpose: str, posterior: Tensor) -> Tensor:
        mean, deviation = posterior.float().unbind()
        return mean + deviation * self.normal(purpose, mean.shape)


def noise_level(quantile: float, objective: Diffusion, usual_timesteps: str, tokens: int) -> float:
    """From 0, which is clean, to 1."""
    level = quantile
    if (objective.timesteps or usual_timesteps) == "logit_normal":
        level = 0.5 + 0.5 * math.tanh(objective.sigmoid_scale * NormalDist().inv_cdf(quantile) / 2)
    # Flux's rule: the logarithm of the shift rises from 0.5 at 256 tokens to 1.15 at 4,096.
    by_size = math.exp(0.5 + 0.65 * (tokens - 256) / 3840) if objective.resolution_shift else 1.0
    shift = objective.shift or by_size
    return shift * level / (1 + (shift - 1) * level)
