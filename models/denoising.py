"""Families that noise a whole sample at one level and generate with a stock scheduler, by default as a flow."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor

from xbackend.data.samples import Sample
from xbackend.diffusion.family import Generation, Predict
from xbackend.diffusion.noise import Draws, noise_level
from xbackend.errors import InputError
from xbackend.family import Batch
from xbackend.spec.diffusion import SCHEDULER
from xbackend.spec.family import Config

from .diffusers_family import DiffusersFamily
from .patches import latents_of, patches_of


@dataclass(frozen=True)
class Noised:
    latents: Tensor
    target: Tensor
    #: As the model takes it.
    timestep: float
    loss_weight: float = 1.0


class DenoisingFamily(DiffusersFamily):
    """A batch holds the latents as tokens: `noisy` and `target` are (batch, tokens, values per patch)."""

    #: How the published model's timesteps were drawn.
    usual_timesteps = "logit_normal"

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        if not hasattr(diffusers, str(kind := config[SCHEDULER].get("_class_name"))):
            raise InputError(f"the model's scheduler is a {kind}, which diffusers does not have.")

    @abstractmethod
    def clean(self, latents: Tensor) -> Tensor:
        """The VAE's latents as the transformer is to make them."""

    @abstractmethod
    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        """The inverse of `clean`."""

    @abstractmethod
    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """The batch, but for its targets."""

    def add_noise(self, clean: Tensor, noise: Tensor, level: float) -> Noised:
        return Noised(torch.lerp(clean, noise, level), noise - clean, 1000 * level)

    def to_tokens(self, latents: Tensor) -> Tensor:
        """For a batch of latents."""
        return patches_of(latents, self.rules.patch)

    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        """`shape` is one sample's latents'."""
        return latents_of(tokens, shape, self.rules.patch)

    def new_scheduler(self) -> Any:
        config = dict(self.config[SCHEDULER])
        return getattr(diffusers, config["_class_name"]).from_config(config)

    def scheduler_for(self, request: Generation) -> Any:
        """With its timesteps set."""
        (scheduler := self.new_scheduler()).set_timesteps(request.steps)
        return scheduler

    def velocity(self, output: Tensor) -> Tensor:
        """The model's output as its scheduler takes it."""
        return output

    def guidance(self, request: Generation) -> tuple[float, dict[str, Tensor]]:
        """The scale of classifier-free guidance, and entries for the batch of a model that guides itself."""
        return request.guidance_scale, {}

    def first_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """In the order of the stock pipeline's dimensions."""
        return torch.randn(*shape, generator=generator)

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        noised = [self._noised(sample) for sample in samples]
        image = torch.stack([self._image(sample) for sample in samples]) if self.rules.needs_image else None
        timesteps = torch.tensor([item.timestep for item in noised])
        batch = self.inputs(torch.stack([item.latents for item in noised]), timesteps, self.captions(samples), image)
        # An evaluation is not weighted, so that its loss compares between runs.
        weights = [
            0.0 if sample.is_padding else (item.loss_weight if sample.level is None else 1.0) / item.target.numel()
            for sample, item in zip(samples, noised, strict=True)
        ]
        return batch | {
            "target": self.to_tokens(torch.stack([item.target for item in noised])),
            "weights": torch.tensor(weights),
            "samples": sum(not sample.is_padding for sample in samples),
        }

    def _noised(self, sample: Sample) -> Noised:
        draws, level = Draws(sample.seed), sample.level
        posterior = sample.values["latents"]
        if self.objective.posterior == "mean":
            clean = self.clean(posterior[0].float())
        else:
            clean = self.clean(draws.from_posterior("latents", posterior))
        noise = draws.normal("noise", clean.shape)
        if level is None:
            tokens = math.prod(clean.shape[2:]) // self.rules.patch**2
            level = noise_level(draws.uniform("level"), self.objective, self.usual_timesteps, tokens)
            if self.objective.noise_offset:
                noise += self.objective.noise_offset * draws.normal("offset", (1, clean.shape[1], 1, 1))
        return self.add_noise(clean, noise, level)

    def _image(self, sample: Sample) -> Tensor:
        draws, posteriors = Draws(sample.seed), sample.values["image"]
        image = draws.from_posterior("image", posteriors[int(draws.uniform("image draw") * len(posteriors))])
        return image * (sample.level is not None or draws.uniform("image dropout") >= self.objective.image_dropout)

    def summed_loss(self, output: Tensor, batch: Batch) -> Tensor:
        errors: Tensor = (output.float() - batch["target"]).square()
        return errors.sum(2).sum(1).mul(batch["weights"]).sum()

    def generate(self, predict: Predict, request: Generation) -> Tensor:
        rules, generator = self.rules, torch.Generator().manual_seed(request.seed)
        sides = (side // rules.compression for side in request.shape[1:])
        shape = (rules.latent_frames(request.shape.frames), rules.channels, *sides)
        scale, own_guidance = self.guidance(request)
        text, count = self.prompts(request, scale), 1 + (scale > 1)
        # Drawn in the stock pipeline's order, so that a seed gives the same sample there.
        image = None
        if request.image is not None:
            mean, deviation = request.image.float()
            image = torch.stack([mean + deviation * torch.randn(mean.shape, generator=generator)] * count)
        latents, scheduler = self.first_noise(shape, generator)[None], self.scheduler_for(request)
        drawing = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        for timestep in scheduler.timesteps:
            noisy = torch.cat([latents] * count)
            batch = self.inputs(noisy, timestep.expand(count), text, image) | own_guidance
            output = self.velocity(self.from_tokens(predict(batch, self.to_tokens(noisy).shape), shape))
            guided = torch.lerp(output[:1], output[-1:], scale)
            latents = scheduler.step(guided, timestep, latents, return_dict=False, **drawing)[0].float()
        return self.unclean(latents[0], request)


class ImageFamily(DenoisingFamily):
    """With diffusers' `AutoencoderKL`."""

    def clean(self, latents: Tensor) -> Tensor:
        return (latents - float(self.vae_config["shift_factor"] or 0)) * float(self.vae_config["scaling_factor"])

    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        return latents / float(self.vae_config["scaling_factor"]) + float(self.vae_config["shift_factor"] or 0)

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        posterior = vae.encode(pixels[:, 0]).latent_dist
        return torch.stack([posterior.mean, posterior.std], 1).unsqueeze(2)

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        pixels: Tensor = vae.decode(latents).sample
        return pixels
