"""Draws the random values of a diffusion sample: its noise, its latents and its noise level.

All of them follow from the sample's seed, so they do not depend on the rank or the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from xbackend.job.diffusion_tables import Diffusion
from xbackend.seeds import derive_seed

#: `derive_seed` returns 63 bits. `uniform` keeps 52, so that a float represents `step + 0.5` exactly.
_SEED_BITS = 63
_UNIFORM_BITS = 52

#: With `diffusion.resolution_shift`, the logarithm of the shift is linear in the tokens: 0.5 at 256, 1.15 at 4,096.
_BASE_TOKENS = 256
_BASE_LOG_SHIFT = 0.5
_TOKEN_RANGE = 3840
_LOG_SHIFT_RANGE = 0.65


@dataclass(frozen=True)
class Draws:
    """The random numbers of one seed. Each `purpose` has its own stream, so that one setting changes no other draw."""

    seed: int

    def uniform(self, purpose: str) -> float:
        """Return a uniform number in the open interval (0, 1). The same `purpose` always gives the same number."""
        step = derive_seed(self.seed, purpose) >> (_SEED_BITS - _UNIFORM_BITS)
        return float((step + 0.5) / 2**_UNIFORM_BITS)

    def normal(self, purpose: str, shape: Sequence[int]) -> Tensor:
        """Return standard normal numbers, on the host and in fp32."""
        # NumPy draws them, because torch draws other normal numbers on ARM hosts than on x86.
        bits = np.random.PCG64(derive_seed(self.seed, purpose))
        values = np.random.Generator(bits).standard_normal(tuple(shape), dtype=np.float32)
        return torch.from_numpy(values)

    def from_posterior(self, purpose: str, posterior: Tensor) -> Tensor:
        """Draw latents from a posterior, which stacks their mean and their standard deviation."""
        mean, deviation = posterior.float().unbind()
        return mean + deviation * self.normal(purpose, mean.shape)


def compute_noise_level(quantile: float, objective: Diffusion, default_timesteps: str, tokens: int) -> float:
    """Map a uniform `quantile` in (0, 1) to a noise level between 0 (clean) and 1 (pure noise).

    The level is uniform or logit-normal, and is then shifted: a shift above 1 favours higher noise. A fixed
    `objective.shift` takes precedence over `objective.resolution_shift`.

    Args:
        quantile: The position in the distribution.
        objective: The job's `[diffusion]` settings.
        default_timesteps: The model's own distribution, which applies if `objective.timesteps` is not set.
        tokens: The sample's sequence length, on which the resolution shift depends.
    """
    level = quantile
    if (objective.timesteps or default_timesteps) == "logit_normal":
        logit = objective.sigmoid_scale * NormalDist().inv_cdf(quantile)
        level = 0.5 + 0.5 * math.tanh(logit / 2)  # The sigmoid, in a form that cannot overflow.

    if objective.shift:
        shift = objective.shift
    elif objective.resolution_shift:
        shift = math.exp(_BASE_LOG_SHIFT + _LOG_SHIFT_RANGE * (tokens - _BASE_TOKENS) / _TOKEN_RANGE)
    else:
        shift = 1.0
    return shift * level / (1 + (shift - 1) * level)
