"""The tables and keys that only diffusion jobs have."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from xbackend.spec.table import Count, Natural, NonNegative, Positive, Share, Table, Text


def _checked_size(text: str) -> str:
    if not re.fullmatch(r"[1-9]\d{0,4}x[1-9]\d{0,4}", text):
        raise ValueError(f'has "{text}", but a size is WIDTHxHEIGHT, such as "1360x768"')
    return text


def _checked_bucket(text: str) -> str:
    if not re.fullmatch(r"[1-9]\d{0,4}(x[1-9]\d{0,4}){1,2}", text):
        raise ValueError(
            f'has "{text}", but a size is WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES, such as "1360x768" or "1360x768x81"'
        )
    return text


Size = Annotated[str, AfterValidator(_checked_size)]
Bucket = Annotated[str, AfterValidator(_checked_bucket)]
FrameRate = Annotated[float, Field(gt=0, le=1000)]
#: What becomes of the samples of a bucket that fill no whole batch in an epoch.
LastBatch = Literal["carry", "fill", "drop"]


def width_and_height(size: str) -> tuple[int, int]:
    width, height = map(int, size.split("x")[:2])
    return width, height


def _listed(value: object) -> object:
    return value if isinstance(value, list) or value is None else [value]


class DiffusionData(Table):
    """The keys of `[data]` for images and videos. None is the model's own value."""

    captions: Text | None = None
    images: Text | None = None
    folder: Text | None = None
    file_key: Text | None = None
    caption_prefix: str = ""
    default_caption: str | None = None
    empty_captions: Literal["missing", "keep"] = "missing"
    captions_json: Literal["first", "only"] = "first"
    clean_captions: bool = False
    caption_tokens: Count | None = None
    llama_tokens: Count | None = None
    repeats: Count = 1
    folder_repeats: bool = True
    folder_manifests: bool = True
    subfolders: bool = True

    sizes: Annotated[list[Bucket], Field(min_length=1)] | None = None
    resolutions: Annotated[list[Count], Field(min_length=1)] | None = None
    aspect_ratios: Annotated[list[Annotated[float, Field(ge=0.01, le=100)]], Field(min_length=1)] | None = None
    fit: Literal["crop", "stretch"] = "crop"
    last_batch: LastBatch = "carry"

    frames: Annotated[list[Count], Field(min_length=1)] | None = None
    fps: FrameRate | Literal["source"] | None = None
    fps_mode: Literal["resample", "stride"] = "resample"
    skip_frames: Natural = 0
    clip_mode: Literal["single_beginning", "single_middle", "multiple_overlapping", "spread"] = "single_beginning"
    short_clips: Literal["skip", "pad", "shorten", "spread"] = "skip"
    max_skipped: Share = 0.1

    _one_or_many = field_validator("sizes", "resolutions", "aspect_ratios", "frames", mode="before")(_listed)

    @field_validator("fps", mode="wrap")
    @classmethod
    def _rate_or_source(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """One message, where pydantic would give one for each member of the union."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(
                f'is {value!r}, but must be a number above 0 and up to 1000, or "source" for each file\'s own rate'
            ) from None


class Prepare(Table):
    batch_size: Count = 1
    #: None is untiled wherever that fits the device.
    vae_tiling: bool | None = None
    vae_slicing: bool = True
    file_timeout_seconds: Positive = 120.0


class Diffusion(Table):
    caption_dropout: Share = 0.0
    dropped_caption: Literal["empty", "zeros"] = "empty"
    timesteps: Literal["uniform", "logit_normal"] | None = None
    sigmoid_scale: Positive = 1.0
    shift: Positive | None = None
    resolution_shift: bool = False
    posterior: Literal["sample", "mean"] = "sample"
    snr_gamma: Positive | None = None
    noise_offset: NonNegative = 0.0
    image_dropout: Share = 0.0
    image_noise_draws: Annotated[int, Field(ge=0, le=64)] = 4


class GenerationSettings(Table):
    """How a sample is generated. None is the first bucket's value, or the family's."""

    negative_prompt: str = ""
    size: Size | None = None
    frames: Count | None = None
    fps: FrameRate | None = None
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    guidance_scale: Annotated[float, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0, le=2**63)] = 0


class SampleSettings(GenerationSettings):
    prompts: list[str] = Field(default_factory=list)
    images: list[Text] = Field(default_factory=list)
    every_steps: Count | None = None
    every_epochs: Positive | None = None
    at_start: bool = False

    _one_or_many = field_validator("prompts", "images", mode="before")(_listed)
