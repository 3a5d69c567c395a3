"""Defines what a diffusion architecture, such as Wan or CogVideoX, implements to encode and to generate samples."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xbackend.family import Batch, Family
from xbackend.job.diffusion_tables import Diffusion
from xbackend.spec.diffusion import DiffusionSpec, Shape
from xbackend.spec.family import Config

# These unmodified ("stock") diffusers and transformers objects have no common typed base class.
#: A diffusers autoencoder, with the attributes `use_tiling` and `use_slicing`.
StockVae = Any
StockTextEncoder = Any
StockTokenizer = Any

#: `predict(batch, shape)` runs the transformer, and returns its prediction, of that shape, on the CPU and in fp32.
Predict = Callable[[Batch, Sequence[int]], Tensor]


@dataclass(frozen=True)
class Generation:
    """A request to generate one image or video."""

    shape: Shape
    steps: int
    guidance_scale: float
    seed: int
    #: Each text encoder's embedding of the prompt, and of the negative prompt.
    prompt: Mapping[str, Tensor]
    negative: Mapping[str, Tensor]
    #: The posterior of the first frame, for a model that starts from one.
    image: Tensor | None = None


class DiffusionFamily(Family):
    """A diffusion transformer, with methods that convert between pixels or text and its inputs and outputs.

    Latents are (frames, channels, height, width). A posterior stacks their mean and their standard deviation.
    A training sample has these values:

    - `latents`: the posterior of the clip.
    - `image`: for an image-to-video model, several posteriors of the noised first frame.
    - Each text encoder's name: its embedding of the caption.
    - `empty.` and that name: its embedding of the empty caption, if caption dropout substitutes that.
    """

    #: The description of the architecture that needs no torch, such as its components' classes.
    spec: DiffusionSpec
    #: diffusers' name for the pipeline that loads an export, if it has one.
    pipeline: str | None
    objective = Diffusion()

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self.config = config
        #: The shapes that this config accepts, and its default settings for generation.
        self.rules = self.spec.rules(config)

    @property
    @abstractmethod
    def vae_class(self) -> StockVae:
        """The class of the family's VAE."""

    @abstractmethod
    def embed(
        self, name: str, encoder: StockTextEncoder, tokenizer: StockTokenizer, captions: list[str], tokens: int
    ) -> Tensor:
        """Return one embedding per caption from the text encoder `name`, as diffusers' pipeline computes it."""

    @abstractmethod
    def clean_caption(self, caption: str) -> str:
        """Return the caption without addresses, markup and stray punctuation, as `data.clean_captions` asks."""

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Return the shape that `embed` gives one caption, by text encoder. The default is one state per token."""
        return dict.fromkeys(self.spec.text_encoders, (tokens, self.rules.text_width))

    @abstractmethod
    def encode(self, vae: StockVae, pixels: Tensor) -> Tensor:
        """Return a posterior for each clip in `pixels`, which is (batch, frames, 3, height, width), from -1 to 1."""

    @abstractmethod
    def generate(self, predict: Predict, request: Generation) -> Tensor:
        """Return new latents, on the scale that the VAE decodes.

        Ranks generate different prompts side by side, so `predict` must be called equally often for every prompt.
        """

    def predictions(self, request: Generation) -> int:
        """Return how often `generate` calls `predict` for this request."""
        return request.steps

    @abstractmethod
    def decode(self, vae: StockVae, latents: Tensor) -> Tensor:
        """Return the pixels of `latents`, as (frames, 3, height, width), from -1 to 1."""
