"""What diffusers' transformers share: building them, their captions and loss, and the way to the engine's attention."""

import functools
import inspect
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.attention_dispatch import attention_backend
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbackend.data.samples import Sample
from xbackend.diffusion.family import DiffusionFamily, Generation
from xbackend.diffusion.noise import Draws
from xbackend.errors import InputError, suggest
from xbackend.family import Batch, Initial, Streams
from xbackend.spec.diffusion import VAE
from xbackend.spec.family import Config

from .diffusers_spec import NEW_VAE_KEYS, DiffusersSpec


class AttentionThrough(TorchFunctionMode):
    """Sends a stock block's attention to the engine's, so that its processors need no rewriting."""

    def __init__(self, *attentions: Callable[..., Tensor]) -> None:
        """They take the block's calls in turn."""
        super().__init__()
        self._attentions = itertools.cycle(attentions)
        # Any other, which DIFFUSERS_ATTN_BACKEND may name, would go past the engine without a word.
        self._native = attention_backend("native")

    def __enter__(self) -> Any:
        self._native.__enter__()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._native.__exit__(*error)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        return self._attend(*args, **kwargs or {})

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **others: Any) -> Tensor:
        assert all(option is None or not option for option in others.values()), "only plain attention is sent on"
        return next(self._attentions)(query, key, value, scale=scale)


class DiffusersFamily(DiffusionFamily):
    spec: DiffusersSpec
    stock_class: Any

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        arguments = inspect.signature(self.vae_class).parameters
        for key in config.get(NEW_VAE_KEYS, ()):
            if key not in arguments:
                raise InputError(f"unknown key model.config.vae.{key}. {suggest(key, arguments)}")
        self.width = self.spec.sizes(config).width
        self.vae_config = {key: value.default for key, value in arguments.items()} | dict(config[VAE])

    @property
    def vae_class(self) -> Any:
        return getattr(diffusers, self.spec.vae_class)

    @abstractmethod
    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        """The output of the stock `forward`, as tokens."""

    @abstractmethod
    def summed_loss(self, output: Tensor, batch: Batch) -> Tensor:
        """Each sample's mean squared error, added up in fp32."""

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
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            return Initial(std=1 / math.sqrt(3 * math.prod(layer.weight.shape[1:])), uniform=True)
        if attribute == "weight" and layer.weight.ndim == 2:
            return Initial(std=1 / math.sqrt(layer.weight.shape[1]))
        return Initial(mean=float(attribute == "weight"))

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        self._empty.save_config(folder)

    def captions(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Per text encoder, after caption dropout."""
        return {name: torch.stack([self._caption(s, name) for s in samples]) for name in self.spec.text_encoders}

    def _caption(self, sample: Sample, name: str) -> Tensor:
        embedding: Tensor = sample.values[name]
        if sample.level is None and Draws(sample.seed).uniform("caption") < self.objective.caption_dropout:
            zeros = self.objective.dropped_caption == "zeros"
            embedding = torch.zeros_like(embedding) if zeros else sample.values[f"empty.{name}"]
        return embedding

    def prompts(self, request: Generation, scale: float) -> dict[str, Tensor]:
        """Per text encoder: the prompt, after the negative one where there is guidance."""
        prompts = [request.negative, request.prompt][scale <= 1 :]
        return {name: torch.stack([prompt[name] for prompt in prompts]) for name in request.prompt}

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["samples"])

    def finish(self, output: Tensor, batch: Batch) -> Streams:
        """What the output unit returns."""
        if "target" not in batch:
            return {"loss": output.new_zeros((), dtype=torch.float32), "prediction": output}
        return {"loss": self.summed_loss(output, batch)}

    def plain_loss(self, model: Any, batch: Batch) -> Tensor:
        return self.summed_loss(self.stock_tokens(model, batch), batch)

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        posterior = vae.encode(pixels.transpose(1, 2)).latent_dist
        return torch.stack([posterior.mean, posterior.std], 1).transpose(2, 3)

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        pixels: Tensor = vae.decode(latents.transpose(0, 1)[None]).sample
        return pixels[0].transpose(0, 1)
