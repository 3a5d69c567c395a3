"""The interface that describes a family of diffusion models, such as Wan or Flux, without importing torch.

A diffusion model is a pipeline of components. The transformer is trained, and the VAE and text encoders are frozen.
The VAE compresses pixels to latents, and the transformer groups latents into patches, each of which is one token.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from xbackend.spec.family import Config, FamilySpec

#: The component that is trained.
TRANSFORMER = "transformer"
VAE = "vae"
SCHEDULER = "scheduler"
#: A job gives this in place of a component's path to get random weights for `model.config`, as a rehearsal does.
RANDOM = "builtin:random"
#: The length of a caption in a rehearsal.
TOY_CAPTION_TOKENS = 14


class Shape(NamedTuple):
    """The size of a video, in frames and pixels. An image has one frame."""

    frames: int
    height: int
    width: int

    @property
    def size(self) -> str:
        """The width and the height, as in 832x480."""
        return f"{self.width}x{self.height}"

    def __str__(self) -> str:
        if self.frames > 1:
            return f"{self.size}, {self.frames} frames"
        return self.size


class LogNormal(NamedTuple):
    """A distribution of positive numbers whose logarithm is normal."""

    log_mean: float
    log_std: float


@dataclass(frozen=True)
class DiffusionRules:
    """The shapes that one diffusion model takes, and its defaults for generation."""

    #: The shape that the model was published for. It is the default for a job that sets no shape.
    native: Shape
    fps: float
    guidance_scale: float
    caption_tokens: int
    #: The VAE's spatial downsampling factor: the number of pixels per latent along each side.
    compression: int
    #: The transformer's spatial patch size: the number of latents per token along each side.
    patch: int
    #: The VAE's temporal downsampling factor, which applies after the first frame. None for an image model.
    frame_step: int | None = None
    #: The transformer's temporal patch size: the number of latent frames per token.
    frame_patch: int = 1
    #: The default number of denoising steps.
    steps: int = 50
    #: Whether the model is conditioned on a first frame.
    needs_image: bool = False
    #: The strength of the noise that training adds to that frame's pixels, or None if it adds none.
    image_noise: LogNormal | None = None
    #: Whether the model's positions are a learned table, which fits only the native size.
    size_is_fixed: bool = False
    #: The largest (width, height) that the diffusers pipeline has position embeddings for. None if unlimited.
    max_pipeline_size: tuple[int, int] | None = None
    #: The number of channels in the latents.
    channels: int = 16
    #: The number of values per token in a caption's embeddings.
    text_width: int = 4096
    #: The keys of `[diffusion]` that apply to the model's objective.
    objective_keys: Collection[str] = ()
    #: The names of the parts of the objective whose validation losses are reported separately.
    separately_evaluated_parts: tuple[str, ...] = ()

    default_task: ClassVar[str] = "denoising"

    @property
    def side_multiple(self) -> int:
        """The number of pixels along a token's side, which must divide the height and the width."""
        return self.compression * self.patch

    def encoded_frames(self, frames: int) -> int:
        """Return how many latent frames the VAE makes of a video's frames."""
        return (frames - 1) // (self.frame_step or 1) + 1

    def latent_frames(self, frames: int) -> int:
        """Return how many latent frames the transformer sees, which are the VAE's padded to whole patches."""
        return _round_up(self.encoded_frames(frames), self.frame_patch)

    def tokens(self, shape: Shape) -> int:
        """Count the tokens of a sample of this shape, without those of its caption."""
        depth = self.latent_frames(shape.frames) // self.frame_patch
        rows = shape.height // self.side_multiple
        columns = shape.width // self.side_multiple
        return depth * rows * columns

    def frame_problems(self, key: str, frames: int) -> Iterator[str]:
        """Yield an error message if the model does not support `frames`, which is the value of the job's `key`."""
        if self.frame_step is None:
            if frames > 1:
                yield f"{key} is {frames}, but the model takes images only. Leave it out."
            return

        excess = (frames - 1) % self.frame_step
        if excess:
            fewer = frames - excess
            more = fewer + self.frame_step
            yield f"{key} has {frames}, but the VAE takes {self.frame_step}n + 1 frames. Use {fewer} or {more}."

    def size_problems(self, key: str, width: int, height: int) -> Iterator[str]:
        """Yield an error message if the model does not support this size, which is the value of the job's `key`."""
        step = self.side_multiple
        is_native = width == self.native.width and height == self.native.height
        if self.size_is_fixed and not is_native:
            yield f"{key} has {width}x{height}, but this model has learned positions for {self.native.size} alone."
        elif width % step or height % step:
            smaller = f"{_round_down(width, step)}x{_round_down(height, step)}"
            larger = f"{_round_up(width, step)}x{_round_up(height, step)}"
            nearest = smaller if smaller == larger else f"{smaller} or {larger}"
            yield f"{key} has {width}x{height}, but both sides must be multiples of {step}. Use {nearest}."


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _round_down(count: int, multiple: int) -> int:
    """Round down to a multiple, but never to zero."""
    return max(count // multiple, 1) * multiple


@dataclass(frozen=True)
class TextEncoder:
    """One of the frozen models that embed a diffusion model's captions."""

    #: transformers' name for the encoder's class.
    stock_class: str
    #: The component that tokenizes for the encoder.
    tokenizer: str
    #: Whether `memory.text_encoder_4bit` applies to the encoder.
    is_large: bool = False
    #: Whether the encoder gives one vector for a whole caption, in place of one per token.
    is_pooled: bool = False
    #: The key of `[data]` with which a job can give this encoder a caption length of its own.
    length_key: str | None = None


class DiffusionSpec(FamilySpec):
    """A diffusion family's spec. Its config is the transformer's, with a table for each other component."""

    default_task = DiffusionRules.default_task
    #: The text encoders, by the name of their component.
    text_encoders: Mapping[str, TextEncoder]
    #: The name of the VAE's class.
    vae_class: str
    #: The key of `presets` for each known hub name. That config is used when the real one cannot be downloaded.
    published: Mapping[str, str] = {}
    #: For a model whose files are absent: regular expressions for its lower-case name, each mapped to the key of
    #: `presets` that describes it, or to None if no preset does. The first pattern that matches is used.
    name_patterns: Mapping[str, str | None] = {}
    #: This is part of each cached caption's key. Increase it when a change gives a caption different embeddings.
    caption_version = 1
    has_scheduler = True
    #: The possible subfolder names of a component, in order of preference. The default is the component's own name.
    folders: Mapping[str, tuple[str, ...]] = {}

    @property
    def components(self) -> list[str]:
        """The names of the parts of a pipeline, as a job's `model.components` has them."""
        names = [TRANSFORMER, VAE]
        if self.has_scheduler:
            names.append(SCHEDULER)
        names += self.text_encoders.keys()
        names += [encoder.tokenizer for encoder in self.text_encoders.values()]
        return names

    def toy_components(self) -> dict[str, str]:
        return {name: RANDOM for name in self.components if name not in (TRANSFORMER, SCHEDULER)}

    @abstractmethod
    def rules(self, config: Config) -> DiffusionRules:
        """Return the shapes that a model with this config takes, and its defaults for generation."""

    @abstractmethod
    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """Return the config that the names and shapes of a file's tensors imply, or None for another family's file."""

    def folders_of(self, component: str) -> tuple[str, ...]:
        """Return the possible subfolder names of a component, in order of preference."""
        return self.folders.get(component, (component,))

    def config_for_size(self, config: Config, width: int, height: int) -> Config:
        """Return the changes to the transformer's config that let the diffusers pipeline render up to this size."""
        return {}

    def comfyui_name(self, layer: str) -> str:
        """Return ComfyUI's name for a layer of an adapter, from diffusers' name for it."""
        return f"diffusion_model.{layer}"

    def refuse_foreign(self, key: str, path: Path, names: Collection[str]) -> None:
        """Raise InputError if `path`, which the job's `key` names, is this model in another trainer's format.

        `names` are the names of the file's tensors, if they are known.
        """
