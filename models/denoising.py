"""Base classes for diffusion families that noise a whole sample at one level, and generate with a diffusers scheduler.

The defaults implement flow matching. One sample's latents are (frames, channels, height, width). `self.objective` is
the job's `[diffusion]` table, and `self.rules` has the model's patch size and VAE compression.
"""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import diffusers
import torch
from torch import Tensor

from xbackend.data.samples import Sample
from xbackend.diffusion.family import Generation, Predict
from xbackend.diffusion.noise import Draws, compute_noise_level
from xbackend.errors import InputError
from xbackend.family import Batch
from xbackend.spec.diffusion import SCHEDULER
from xbackend.spec.family import Config

from .diffusers_family import DiffusersFamily, StockVae, count_real_samples, is_training_sample
from .patches import patchify, unpatchify

#: A scheduler of diffusers. Their common base class declares neither `step` nor `set_timesteps`.
Scheduler: TypeAlias = Any

#: A flow model takes a noise level from 0 to 1 as a timestep from 0 to this.
FLOW_TIMESTEPS = 1000


@dataclass(frozen=True)
class NoisedSample:
    """One sample's noisy latents, and what the model should predict from them."""

    latents: Tensor
    target: Tensor
    #: The noise level, on the scale that the model takes.
    timestep: float
    loss_weight: float = 1.0


@dataclass(frozen=True)
class Guidance:
    """How generation is steered towards the prompt."""

    #: The scale of classifier-free guidance. At 1 or below, the negative prompt is not used.
    scale: float
    #: Further entries for the batch, for a model that has guidance distilled into it.
    batch_entries: Mapping[str, Tensor] = field(default_factory=dict)


class DenoisingFamily(DiffusersFamily):
    """A family that is trained to predict a target from noised latents, with a mean squared error.

    Training and generation call the hooks in this order. A subclass must define `clean`, `unclean` and `inputs`.

        make_batch: VAE latents -> `clean` (normalize) -> `add_noise` -> `inputs` (build the model's inputs)
        generate:   `first_noise` -> `inputs` and a scheduler step, repeated -> `unclean` (denormalize) -> VAE latents
    """

    #: The distribution from which the published model's timesteps were drawn.
    default_timestep_distribution = "logit_normal"

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        scheduler_class = config[SCHEDULER].get("_class_name")
        if not hasattr(diffusers, str(scheduler_class)):
            raise InputError(f"the model's scheduler is a {scheduler_class}, which diffusers does not have.")

    @abstractmethod
    def clean(self, latents: Tensor) -> Tensor:
        """Normalize one sample's latents from the VAE's scale to the transformer's, as in `(latents - mean) / std`.

        The result is what the literature calls the clean latents, x0: the sample before any noise is added.
        """

    @abstractmethod
    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        """Denormalize one generated sample's latents back to the VAE's scale, as in `latents * std + mean`.

        This is the inverse of `clean`, and adds no noise. If `clean` pads the frames, `request` says how many to keep.
        """

    @abstractmethod
    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """Build the model's inputs for one forward pass, in training or in generation.

        Args:
            noisy: The noised latents, as (batch, frames, channels, height, width).
            timesteps: Each sample's noise level on the scale of `NoisedSample.timestep`, as (batch,).
            text: The captions' embeddings by the name of their text encoder, each with the batch as dimension 0.
            image: For a model that starts from a first frame, that frame's latents on the VAE's scale, as
                (batch, 1, channels, height, width). Otherwise None.

        Returns:
            A new dict with everything that the family's units read from the batch, on the host. It has the latents as
            tokens under "noisy", (batch, tokens, values per patch). The other keys are the family's own, such as its
            captions and rotary tables. "target", "weights" and "samples" are reserved for `make_batch`.
        """

    def add_noise(self, clean_latents: Tensor, noise: Tensor, level: float) -> NoisedSample:
        """Mix one sample with noise, at a level from 0 for none to 1 for pure noise."""
        noisy = torch.lerp(clean_latents, noise, level)
        return NoisedSample(latents=noisy, target=noise - clean_latents, timestep=FLOW_TIMESTEPS * level)

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Cut (batch, frames, channels, height, width) into (batch, tokens, values per patch)."""
        return patchify(latents, self.rules.patch)

    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `to_tokens`. `shape` is that of one sample's latents."""
        return unpatchify(tokens, shape, self.rules.patch)

    def build_scheduler(self) -> Scheduler:
        """Return a new scheduler of the class and settings in the model's config, with no timesteps set."""
        config = dict(self.config[SCHEDULER])
        scheduler_class = getattr(diffusers, config["_class_name"])
        return scheduler_class.from_config(config)

    def scheduler_for(self, request: Generation) -> Scheduler:
        """Build the scheduler for one generation, and set its timesteps as the model's diffusers pipeline does."""
        scheduler = self.build_scheduler()
        scheduler.set_timesteps(request.steps)
        return scheduler

    def output_to_velocity(self, output: Tensor) -> Tensor:
        """Convert the model's output into what its scheduler takes."""
        return output

    def guidance(self, request: Generation) -> Guidance:
        """Choose how `generate` applies `request.guidance_scale`. The default is classifier-free guidance.

        A model with distilled guidance returns a scale of 1, and passes the requested scale in `batch_entries`.
        """
        return Guidance(scale=request.guidance_scale)

    def first_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Draw the pure noise that generation starts from, of `shape`: (frames, channels, height, width).

        Override this if the model's diffusers pipeline draws its noise in another order of dimensions, so that a seed
        gives the same sample there and here.
        """
        return torch.randn(*shape, generator=generator)

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        """Noise the samples, and return the model's inputs together with what the loss needs.

        That is "target", (batch, tokens, values per patch), each sample's loss weight in "weights", and the number of
        samples that are not padding in "samples".
        """
        noised = [self._noise_sample(sample) for sample in samples]
        noisy = torch.stack([item.latents for item in noised])
        timesteps = torch.tensor([item.timestep for item in noised])
        image = None
        if self.rules.needs_image:
            image = torch.stack([self._draw_first_frame(sample) for sample in samples])
        batch = self.inputs(noisy, timesteps, self.stack_caption_embeddings(samples), image)

        targets = torch.stack([item.target for item in noised])
        weights = [_compute_element_weight(sample, item) for sample, item in zip(samples, noised, strict=True)]
        return batch | {
            "target": self.to_tokens(targets),
            "weights": torch.tensor(weights),
            "samples": count_real_samples(samples),
        }

    def _noise_sample(self, sample: Sample) -> NoisedSample:
        """Draw a sample's clean latents from its posterior, and noise them.

        Training draws the noise level, and may add a noise offset. Validation uses `sample.level`, and no offset.
        """
        # Each draw depends only on the sample's seed and on the draw's name, so it is the same in every layout.
        draws = Draws(sample.seed)
        posterior = sample.values["latents"]  # The VAE encoder's mean and standard deviation, stacked.
        if self.objective.posterior == "mean":
            latents = posterior[0].float()
        else:
            latents = draws.from_posterior("latents", posterior)
        clean_latents = self.clean(latents)
        noise = draws.normal("noise", clean_latents.shape)
        if sample.level is not None:
            return self.add_noise(clean_latents, noise, sample.level)

        _frames, channels, height, width = clean_latents.shape
        tokens_per_frame = height * width // self.rules.patch**2
        level = compute_noise_level(
            draws.uniform("level"), self.objective, self.default_timestep_distribution, tokens_per_frame
        )
        if self.objective.noise_offset:
            noise += self.objective.noise_offset * draws.normal("offset", (1, channels, 1, 1))
        return self.add_noise(clean_latents, noise, level)

    def _draw_first_frame(self, sample: Sample) -> Tensor:
        """Draw the latents of the frame that conditions a sample. In training, image dropout may zero them."""
        draws = Draws(sample.seed)
        posteriors = sample.values["image"]
        choice = int(draws.uniform("image draw") * len(posteriors))
        image = draws.from_posterior("image", posteriors[choice])

        if is_training_sample(sample) and draws.uniform("image dropout") < self.objective.image_dropout:
            return image * 0
        return image

    def summed_loss(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the sum over the samples of their weighted mean squared errors, in fp32."""
        squared_errors: Tensor = (output.float() - batch["target"]).square()
        per_sample = squared_errors.sum(dim=2).sum(dim=1)
        return per_sample.mul(batch["weights"]).sum()

    def generate(self, predict: Predict, request: Generation) -> Tensor:
        """Run the scheduler's denoising loop for one prompt, and return latents on the scale that the VAE decodes.

        `predict(batch, shape)` runs the transformer, and returns its output tokens of that shape on the host.

        The scheduler's `init_noise_sigma` and `scale_model_input` are not applied. The flow-matching pipelines of
        diffusers do not use them, and for DDIM they change nothing. A family whose scheduler depends on them, such as
        `EulerDiscreteScheduler`, must scale the latents itself in `first_noise` and `inputs`.
        """
        guidance = self.guidance(request)
        text = self.stack_prompt_embeddings(request, guidance.scale)
        # With classifier-free guidance, each prediction is for the negative prompt and then for the prompt.
        copies = 2 if guidance.scale > 1 else 1

        # The draws come in the stock pipeline's order, so that a seed gives the same sample there.
        generator = torch.Generator().manual_seed(request.seed)
        image = None
        if request.image is not None:
            image = torch.stack([_sample_posterior(request.image, generator)] * copies)
        shape = self._latent_shape(request)
        latents = self.first_noise(shape, generator)[None]

        scheduler = self.scheduler_for(request)
        step_options = _make_step_options(scheduler, generator)
        for timestep in scheduler.timesteps:
            noisy = torch.cat([latents] * copies)
            batch = self.inputs(noisy, timestep.expand(copies), text, image)
            batch.update(guidance.batch_entries)
            predicted_tokens = predict(batch, self.to_tokens(noisy).shape)

            velocities = self.output_to_velocity(self.from_tokens(predicted_tokens, shape))
            guided = torch.lerp(velocities[:1], velocities[-1:], guidance.scale)
            latents = scheduler.step(guided, timestep, latents, **step_options)[0].float()
        return self.unclean(latents[0], request)

    def _latent_shape(self, request: Generation) -> tuple[int, ...]:
        """Return (frames, channels, height, width) of the latents that the request asks for."""
        frames = self.rules.latent_frames(request.shape.frames)
        height = request.shape.height // self.rules.compression
        width = request.shape.width // self.rules.compression
        return frames, self.rules.channels, height, width


def _sample_posterior(posterior: Tensor, generator: torch.Generator) -> Tensor:
    """Draw fp32 latents from a VAE posterior, which is a mean and a standard deviation stacked along dimension 0."""
    mean, deviation = posterior.float()
    latents: Tensor = mean + deviation * torch.randn(mean.shape, generator=generator)
    return latents


def _make_step_options(scheduler: Scheduler, generator: torch.Generator) -> dict[str, object]:
    """Return the keywords for `scheduler.step`. Only some schedulers accept a generator."""
    options: dict[str, object] = {"return_dict": False}
    if "generator" in inspect.signature(scheduler.step).parameters:
        options["generator"] = generator
    return options


def _compute_element_weight(sample: Sample, noised: NoisedSample) -> float:
    """Return the factor that turns a sample's summed squared error into its weighted mean."""
    if sample.is_padding:
        return 0.0
    # Evaluation samples are not weighted, so that runs with different weightings have comparable losses.
    weight = noised.loss_weight if is_training_sample(sample) else 1.0
    return weight / math.prod(noised.target.shape)


class ImageFamily(DenoisingFamily):
    """A family of image models whose VAE is diffusers' `AutoencoderKL`. Their latents have a single frame."""

    @property
    def _latent_shift(self) -> float:
        return float(self.vae_config["shift_factor"] or 0)

    @property
    def _latent_scale(self) -> float:
        return float(self.vae_config["scaling_factor"])

    def clean(self, latents: Tensor) -> Tensor:
        """Normalize the VAE's latents with its shift and scaling factors."""
        return (latents - self._latent_shift) * self._latent_scale

    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        """Denormalize the latents with the VAE's scaling and shift factors, so that it can decode them."""
        return latents / self._latent_scale + self._latent_shift

    def encode(self, vae: StockVae, pixels: Tensor) -> Tensor:
        """Encode (batch, 1, 3, height, width) into means and deviations: (batch, 2, 1, channels, height, width)."""
        posterior = vae.encode(pixels[:, 0]).latent_dist
        return torch.stack([posterior.mean, posterior.std], dim=1).unsqueeze(2)

    def decode(self, vae: StockVae, latents: Tensor) -> Tensor:
        """Decode (1, channels, height, width) into (1, 3, height, width)."""
        pixels: Tensor = vae.decode(latents).sample
        return pixels
