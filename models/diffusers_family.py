"""What diffusers' transformers share: batches, the loss, the denoising loop, and the way to the engine's attention."""

import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbackend.data.samples import Sample
from xbackend.diffusion.family import Generation, MediaFamily, Predict
from xbackend.diffusion.noise import Draws, noise_level
from xbackend.errors import InputError, suggest
from xbackend.family import Attention, Batch, Initial, Streams
from xbackend.spec.family import Config
from xbackend.spec.media import SCHEDULER, VAE


@dataclass(frozen=True)
class Noised:
    latents: Tensor
    target: Tensor
    #: As the model takes it.
    timestep: float
    loss_weight: float = 1.0


class AttentionThrough(TorchFunctionMode):
    """Sends a stock block's attention to the engine's, so that its processors need no rewriting."""

    def __init__(self, attention: Attention, parts: Sequence[int]) -> None:
        super().__init__()
        self._attention, self._parts = attention, parts

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        return self._attend(*args, **kwargs or {})

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **others: Any) -> Tensor:
        assert all(option is None or not option for option in others.values()), "only plain attention is sent on"
        return self._attention(query, key, value, scale=scale, parts=self._parts)


class DiffusersFamily(MediaFamily):
    """A batch holds the latents as tokens: `noisy` and `target` are (batch, tokens, values per patch)."""

    stock_class: Any
    #: How the published model's timesteps were drawn.
    usual_timesteps: str

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        for name, kind in ((VAE, self.spec.vae_class), (SCHEDULER, config[SCHEDULER].get("_class_name"))):
            if not hasattr(diffusers, str(kind)):
                raise InputError(f"the model's {name} is a {kind}, which diffusers does not have.")
        known = inspect.signature(getattr(diffusers, self.spec.vae_class).__init__).parameters
        for key in config[VAE]:
            if key not in known and not key.startswith("_"):
                raise InputError(f"unknown key model.config.vae.{key}. {suggest(key, list(known)[1:])}")
        self.vae_config = {key: value.default for key, value in known.items()} | dict(config[VAE])

    @abstractmethod
    def clean(self, latents: Tensor) -> Tensor:
        """The VAE's latents as the transformer is to make them."""

    @abstractmethod
    def add_noise(self, clean: Tensor, noise: Tensor, level: float) -> Noised: ...

    @abstractmethod
    def to_tokens(self, latents: Tensor) -> Tensor:
        """For a batch of latents."""

    @abstractmethod
    def from_tokens(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        """`shape` is one sample's latents'."""

    @abstractmethod
    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """The batch, but for its targets."""

    @abstractmethod
    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        """The output of the stock `forward`, as tokens."""

    @abstractmethod
    def scheduler_for(self, steps: int) -> Any:
        """With its timesteps set."""

    @abstractmethod
    def unclean(self, latents: Tensor, request: Generation) -> Tensor:
        """The inverse of `clean`."""

    def velocity(self, output: Tensor) -> Tensor:
        """The model's output as its scheduler takes it."""
        return output

    def build(self) -> nn.Module:
        try:
            model: nn.Module = self.stock_class(**{key: self.config[key] for key in self._arguments})
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"diffusers cannot build the model: {error!r}. Check model.config.") from None
        return model

    @property
    def _arguments(self) -> list[str]:
        return [key for key in inspect.signature(self.stock_class.__init__).parameters if key in self.config]

    @functools.cached_property
    def _empty(self) -> Any:
        with torch.device("meta"):
            return self.build()

    def initial(self, name: str) -> Initial:
        """As torch starts its layers."""
        owner, _, attribute = name.rpartition(".")
        layer = self._empty.get_submodule(owner)
        if isinstance(layer, nn.Linear | nn.Conv2d):
            return Initial(std=1 / math.sqrt(3 * math.prod(layer.weight.shape[1:])), uniform=True)
        if attribute == "weight" and layer.weight.ndim == 2:
            return Initial(std=1 / math.sqrt(layer.weight.shape[1]))
        return Initial(mean=float(attribute == "weight"))

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        self._empty.save_config(folder)

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        noised = [self._noised(sample) for sample in samples]
        text = {name: torch.stack([self._caption(s, name) for s in samples]) for name in self.spec.text_encoders}
        image = torch.stack([self._image(sample) for sample in samples]) if self.rules.needs_image else None
        timesteps = torch.tensor([item.timestep for item in noised])
        batch = self.inputs(torch.stack([item.latents for item in noised]), timesteps, text, image)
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
        clean = self.clean(draws.from_posterior("latents", sample.values["latents"]))
        noise = draws.normal("noise", clean.shape)
        if level is None:
            tokens = math.prod(clean.shape[2:]) // self.rules.patch**2
            level = noise_level(draws.uniform("level"), self.objective, self.usual_timesteps, tokens)
            if self.objective.noise_offset:
                noise += self.objective.noise_offset * draws.normal("offset", (1, clean.shape[1], 1, 1))
        return self.add_noise(clean, noise, level)

    def _caption(self, sample: Sample, name: str) -> Tensor:
        embedding: Tensor = sample.values[name]
        if sample.level is None and Draws(sample.seed).uniform("caption") < self.objective.caption_dropout:
            zeros = self.objective.dropped_caption == "zeros"
            embedding = torch.zeros_like(embedding) if zeros else sample.values[f"empty.{name}"]
        return embedding

    def _image(self, sample: Sample) -> Tensor:
        draws, posteriors = Draws(sample.seed), sample.values["image"]
        image = draws.from_posterior("image", posteriors[int(draws.uniform("image draw") * len(posteriors))])
        return image * (sample.level is not None or draws.uniform("image dropout") >= self.objective.image_dropout)

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["samples"])

    def finish(self, output: Tensor, batch: Batch) -> Streams:
        """What the output unit returns."""
        if "target" not in batch:
            return {"loss": output.new_zeros((), dtype=torch.float32), "prediction": output}
        errors = (output.float() - batch["target"]).square()
        return {"loss": (errors.sum(2).sum(1) * batch["weights"]).sum()}

    def plain_loss(self, model: Any, batch: Batch) -> Tensor:
        return self.finish(self.stock_tokens(model, batch), batch)["loss"]

    def generate(self, predict: Predict, request: Generation) -> Tensor:
        rules, generator = self.rules, torch.Generator().manual_seed(request.seed)
        sides = (side // rules.compression for side in request.shape[1:])
        shape = (rules.latent_frames(request.shape.frames), rules.channels, *sides)
        prompts = [request.negative, request.prompt][request.guidance_scale <= 1 :]
        text = {name: torch.stack([prompt[name] for prompt in prompts]) for name in request.prompt}
        # Drawn in the stock pipeline's order, so that a seed gives the same sample there.
        image = None
        if request.image is not None:
            mean, deviation = request.image.float()
            image = torch.stack([mean + deviation * torch.randn(mean.shape, generator=generator)] * len(prompts))
        latents, scheduler = torch.randn(1, *shape, generator=generator), self.scheduler_for(request.steps)
        drawing = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        for timestep in scheduler.timesteps:
            noisy = torch.cat([latents] * len(prompts))
            batch = self.inputs(noisy, timestep.expand(len(prompts)), text, image)
            output = self.velocity(self.from_tokens(predict(batch, self.to_tokens(noisy).shape), shape))
            guided = torch.lerp(output[:1], output[-1:], request.guidance_scale)
            latents = scheduler.step(guided, timestep, latents, return_dict=False, **drawing)[0].float()
        return self.unclean(latents[0], request)


def token_ids(tokenizer: Any, captions: list[str], tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Padded or cut to `tokens`, with their mask."""
    encoded = tokenizer(captions, padding="max_length", max_length=tokens, truncation=True, return_tensors="pt")
    return encoded.input_ids.to(device), encoded.attention_mask.to(device)
