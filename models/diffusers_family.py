"""The base class of the families that train diffusers' transformers.

This class has what those families share: building and initializing the model, caption dropout, and calling the VAE.
`self.objective` is the job's `[diffusion]` table.
"""

import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import diffusers
import torch
from torch import Tensor, nn

from xbackend.data.samples import Sample
from xbackend.diffusion.family import DiffusionFamily, Generation
from xbackend.diffusion.noise import Draws
from xbackend.errors import InputError, suggest
from xbackend.family import Batch, Initial, StockModel, Streams
from xbackend.spec.diffusion import VAE
from xbackend.spec.family import Config

from .diffusers_compat import clean_caption
from .diffusers_spec import NEW_VAE_KEYS, DiffusersSpec

#: A VAE of diffusers. Their common base class declares neither `encode` nor `decode`.
StockVae: TypeAlias = Any


class DiffusersFamily(DiffusionFamily):
    """A family around one of diffusers' transformers. The default VAE is a video's, with channels before frames."""

    spec: DiffusersSpec
    #: diffusers' class of the transformer.
    stock_class: type[StockModel]

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        vae_arguments = inspect.signature(self.vae_class).parameters
        # The spec cannot import diffusers, so it lists the overridden VAE keys that it could not validate.
        for key in config.get(NEW_VAE_KEYS, ()):
            if key not in vae_arguments:
                raise InputError(f"unknown key model.config.vae.{key}. {suggest(key, vae_arguments)}")

        vae_defaults = {key: argument.default for key, argument in vae_arguments.items()}
        self.vae_config = vae_defaults | dict(config[VAE])
        self.width = self.spec.sizes(config).width

    @property
    def vae_class(self) -> type[StockVae]:
        vae_class: type[StockVae] = getattr(diffusers, self.spec.vae_class)
        return vae_class

    @abstractmethod
    def stock_tokens(self, model: StockModel, batch: Batch) -> Tensor:
        """Run the model's own `forward`, and return its output as (batch, tokens, values per patch)."""

    @abstractmethod
    def summed_loss(self, output: Tensor, batch: Batch) -> Tensor:
        """Add up each sample's mean squared error, in fp32. `output` is (batch, tokens, values per patch)."""

    def build(self) -> nn.Module:
        """Construct the stock transformer from the config keys that its constructor takes."""
        accepted = inspect.signature(self.stock_class.__init__).parameters
        arguments = {key: self.config[key] for key in accepted if key in self.config}
        try:
            model: nn.Module = self.stock_class(**arguments)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"diffusers cannot build the model: {error!r}. Check model.config.") from None
        return model

    @functools.cached_property
    def meta_model(self) -> StockModel:
        """The model on the meta device, for its shapes and for its modules that have no weights."""
        with torch.device("meta"):
            return self.build()

    def initial(self, name: str) -> Initial:
        """Return the distribution for initializing the parameter `name` from scratch, following torch's defaults.

        `Initial()` is all zeros, and `Initial(mean=1.0)` is all ones.
        """
        layer_name, _, attribute = name.rpartition(".")
        layer = self.meta_model.get_submodule(layer_name)
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            # torch draws both weight and bias uniformly within 1 / sqrt(fan_in) of zero.
            fan_in = math.prod(layer.weight.shape[1:])
            return Initial(std=1 / math.sqrt(3 * fan_in), uniform=True)
        if attribute != "weight":
            return Initial()
        if layer.weight.ndim == 2:  # A bare matrix, such as that of a mixture's router.
            return Initial(std=1 / math.sqrt(layer.weight.shape[1]))
        return Initial(mean=1.0)  # The scale of a norm.

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        self.meta_model.save_config(folder)

    def clean_caption(self, caption: str) -> str:
        return clean_caption(caption)

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of one caption's embedding, by the name of the text encoder."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, encoder in self.spec.text_encoders.items():
            if encoder.is_pooled:
                shapes[name] = (self.config["pooled_projection_dim"],)
            else:
                shapes[name] = (tokens, self.rules.text_width)
        return shapes

    def stack_caption_embeddings(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Return each text encoder's embeddings of the samples' captions, stacked, after caption dropout."""
        embeddings = {}
        for encoder in self.spec.text_encoders:
            embeddings[encoder] = torch.stack([self._apply_caption_dropout(sample, encoder) for sample in samples])
        return embeddings

    def _apply_caption_dropout(self, sample: Sample, encoder: str) -> Tensor:
        """Return a sample's caption embedding. In training, caption dropout may give zeros or the empty caption's."""
        embedding: Tensor = sample.values[encoder]
        if not is_training_sample(sample):
            return embedding
        is_dropped = Draws(sample.seed).uniform("caption") < self.objective.caption_dropout
        if not is_dropped:
            return embedding

        if self.objective.dropped_caption == "zeros":
            return torch.zeros_like(embedding)
        empty_caption: Tensor = sample.values[f"empty.{encoder}"]
        return empty_caption

    def stack_prompt_embeddings(self, request: Generation, guidance_scale: float) -> dict[str, Tensor]:
        """Return each text encoder's stacked embeddings: [negative, prompt] if `guidance_scale` > 1, or [prompt]."""
        prompts = [request.prompt]
        if guidance_scale > 1:
            prompts = [request.negative, request.prompt]

        embeddings = {}
        for encoder in request.prompt:
            embeddings[encoder] = torch.stack([prompt[encoder] for prompt in prompts])
        return embeddings

    def loss_weight(self, batch: Batch) -> float:
        """Return the number of samples that are not padding, by which the summed loss is later divided."""
        return float(batch["samples"])

    def output_streams(self, output: Tensor, batch: Batch) -> Streams:
        """Return the last unit's result: the `loss`, or a zero loss and the `prediction` if there are no targets."""
        if "target" not in batch:
            return {"loss": output.new_zeros((), dtype=torch.float32), "prediction": output}
        return {"loss": self.summed_loss(output, batch)}

    def plain_loss(self, model: StockModel, batch: Batch) -> Tensor:
        """Return the summed loss from the stock model's own `forward`, as the reference for `xb verify`."""
        return self.summed_loss(self.stock_tokens(model, batch), batch)

    def encode(self, vae: StockVae, pixels: Tensor) -> Tensor:
        """Encode (batch, frames, 3, height, width) into means and deviations: (batch, 2, frames, channels, ...)."""
        posterior = vae.encode(pixels.transpose(1, 2)).latent_dist
        return torch.stack([posterior.mean, posterior.std], dim=1).transpose(2, 3)

    def decode(self, vae: StockVae, latents: Tensor) -> Tensor:
        """Decode (frames, channels, height, width) into (frames, 3, height, width)."""
        channels_first = latents.transpose(0, 1)[None]
        pixels: Tensor = vae.decode(channels_first).sample
        return pixels[0].transpose(0, 1)


def is_training_sample(sample: Sample) -> bool:
    """Return whether the sample is for training. An evaluation sample has a fixed noise level in `sample.level`."""
    return sample.level is None


def count_real_samples(samples: Sequence[Sample]) -> int:
    """Count the samples that are not padding."""
    return sum(1 for sample in samples if not sample.is_padding)
