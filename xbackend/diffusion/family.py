"""What a diffusion family adds to the Family interface: encoding raw samples, and generating new ones."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xbackend.family import Batch, Family
from xbackend.job.diffusion_tables import Diffusion
from xbackend.spec.diffusion import DiffusionSpec, Shape
from xbackend.spec.family import Config

#: The model's `prediction` for a batch, which has the given shape, on the host and in fp32.
Predict = Callable[[Batch, Sequence[int]], Tensor]


@dataclass(frozen=True)
class Generation:
    shape: Shape
    steps: int
    guidance_scale: float
    seed: int
    #: What each text encoder made of the prompt, and of the negative prompt.
    prompt: Mapping[str, Tensor]
    negative: Mapping[str, Tensor]
    #: The posterior of the first frame, for a model that starts from one.
    image: Tensor | None = None


class DiffusionFamily(Family):
    """Latents are (frames, channels, height, width). A posterior stacks their mean and standard deviation.

    A sample's values are the posterior `latents`; `image`, several posteriors of a noised first frame; and under
    each text encoder's name its embedding of the caption, with that of no caption under `empty.` and the name.
    """

    spec: DiffusionSpec
    #: diffusers' name for the pipeline that loads an export, if it has one.
    pipeline: str | None
    objective = Diffusion()

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.config, self.rules = config, self.spec.rules(config)

    @property
    @abstractmethod
    def vae_class(self) -> Any:
        """A diffusers model, with the attributes `use_tiling` and `use_slicing`."""

    @abstractmethod
    def embed(self, name: str, encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
        """One embedding per caption from the text encoder `name`, as the stock pipeline makes it."""

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Of what `embed` makes of one caption, for the planner. CLIP's is pooled."""
        return {
            name: (self.config["pooled_projection_dim"],)
            if encoder.stock_class.startswith("CLIP")
            else (tokens, self.rules.text_width)
            for name, encoder in self.spec.text_encoders.items()
        }

    @abstractmethod
    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        """A posterior per clip. `pixels` is (batch, frames, 3, height, width), from -1 to 1."""

    @abstractmethod
    def generate(self, predict: Predict, request: Generation) -> Tensor:
        """Latents as the VAE decodes them. It calls `predict` equally often for every prompt."""

    def predictions(self, request: Generation) -> int:
        """How often that is."""
        return request.steps

    @abstractmethod
    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """(frames, 3, height, width), from -1 to 1."""
