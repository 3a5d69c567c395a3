"""The torch-free half of a diffusion family: its frozen components, and the shapes that its VAE and patches allow."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from xbackend.spec.family import Config, FamilySpec

#: The component that is trained.
TRANSFORMER = "transformer"
VAE, SCHEDULER = "vae", "scheduler"
#: In place of a component's path: random weights for the config in `model.config`, as a rehearsal has them.
RANDOM = "builtin:random"
TOY_CAPTION_TOKENS = 14


class Shape(NamedTuple):
    """In pixels. An image has one frame."""

    frames: int
    height: int
    width: int

    @property
    def size(self) -> str:
        return f"{self.width}x{self.height}"

    def __str__(self) -> str:
        return self.size + f", {self.frames} frames" * (self.frames > 1)


@dataclass(frozen=True)
class DiffusionRules:
    #: What the model was published for, and what a job gets that states nothing.
    native: Shape
    fps: float
    guidance_scale: float
    caption_tokens: int
    #: Pixels per latent and latents per token, along a side.
    compression: int
    patch: int
    #: Frames per latent frame, after the first. None for a model of images.
    frame_step: int | None = None
    frame_patch: int = 1
    #: Denoising steps.
    steps: int = 50
    #: It is conditioned on a first frame.
    needs_image: bool = False
    #: Its positions are a learned table for the native size.
    size_is_fixed: bool = False
    #: The width and height up to which the stock pipeline has positions, where the config bounds them.
    stock_bounds: tuple[int, int] | None = None
    #: Values in a latent pixel, and in a caption's embeddings per token.
    channels: int = 16
    text_width: int = 4096
    #: The keys of `[diffusion]` that its objective has.
    objective_keys: Collection[str] = ()
    #: Parts of the objective that each get a validation loss of their own.
    evaluated_apart: tuple[str, ...] = ()

    default_task: ClassVar[str] = "denoising"

    @property
    def side_multiple(self) -> int:
        return self.compression * self.patch

    def encoded_frames(self, frames: int) -> int:
        """As the VAE makes them."""
        return (frames - 1) // (self.frame_step or 1) + 1

    def latent_frames(self, frames: int) -> int:
        """As the transformer sees them, which is padded to whole patches."""
        encoded = self.encoded_frames(frames)
        return encoded + -encoded % self.frame_patch

    def tokens(self, shape: Shape) -> int:
        """Without the caption's."""
        per_frame = (shape.height // self.side_multiple) * (shape.width // self.side_multiple)
        return self.latent_frames(shape.frames) // self.frame_patch * per_frame

    def frame_problems(self, key: str, frames: int) -> Iterator[str]:
        if self.frame_step is None:
            if frames > 1:
                yield f"{key} is {frames}, but the model takes images only. Leave it out."
        elif spare := (frames - 1) % self.frame_step:
            yield (
                f"{key} has {frames}, but the VAE takes {self.frame_step}n + 1 frames. "
                f"Use {frames - spare} or {frames - spare + self.frame_step}."
            )

    def size_problems(self, key: str, width: int, height: int) -> Iterator[str]:
        step = self.side_multiple
        if self.size_is_fixed and (height, width) != self.native[1:]:
            yield f"{key} has {width}x{height}, but this model has learned positions for {self.native.size} alone."
        elif width % step or height % step:
            below = "x".join(str(max(side // step, 1) * step) for side in (width, height))
            above = "x".join(str(side + -side % step) for side in (width, height))
            nearest = " or ".join(dict.fromkeys((below, above)))
            yield f"{key} has {width}x{height}, but both sides must be multiples of {step}. Use {nearest}."


@dataclass(frozen=True)
class TextEncoder:
    #: transformers' name for its class.
    stock_class: str
    #: The component that tokenizes for it.
    tokenizer: str
    #: `memory.text_encoder_4bit` applies to it.
    is_large: bool = False


class DiffusionSpec(FamilySpec):
    """Its config is the transformer's, with those of other components as tables under their names."""

    default_task = DiffusionRules.default_task
    text_encoders: Mapping[str, TextEncoder]
    #: The name of the VAE's class.
    vae_class: str
    #: Hub names and their presets, which stand in for them where nothing may be downloaded.
    published: Mapping[str, str] = {}
    #: Patterns for the lower-case name of a model whose files are absent, each with the preset that stands in for it,
    #: or None for a model that no preset describes. The first that matches counts.
    name_patterns: Mapping[str, str | None] = {}
    #: Part of the name of each cached caption. Raise it when the same caption would give other embeddings.
    caption_version = 1
    has_scheduler = True
    #: The folders that a component may have in the published model, best first, where that is not its name.
    folders: Mapping[str, tuple[str, ...]] = {}

    @property
    def components(self) -> list[str]:
        tokenizers = [encoder.tokenizer for encoder in self.text_encoders.values()]
        return [TRANSFORMER, VAE, *[SCHEDULER] * self.has_scheduler, *self.text_encoders, *tokenizers]

    def toy_components(self) -> dict[str, str]:
        return {name: RANDOM for name in self.components if name not in (TRANSFORMER, SCHEDULER)}

    @abstractmethod
    def rules(self, config: Config) -> DiffusionRules: ...

    @abstractmethod
    def config_of(self, shapes: Mapping[str, tuple[int, ...]]) -> Config | None:
        """The config that a file's tensors, by their upstream names, imply. None if they are another family's."""

    def folders_of(self, component: str) -> tuple[str, ...]:
        return self.folders.get(component, (component,))

    def config_for_size(self, config: Config, width: int, height: int) -> Config:
        """The keys of the transformer's config that must change for the stock pipeline to render up to this size."""
        return {}

    def comfyui_name(self, layer: str) -> str:
        """What ComfyUI calls the layer in an adapter."""
        return f"diffusion_model.{layer}"

    def refuse_foreign(self, key: str, path: Path, names: Collection[str]) -> None:
        """Raise InputError if `path` is this model in another trainer's format. `names` are its tensors', if known."""
