"""The schema of the job file's tables and keys that apply only to diffusion models.

Images and clips are resized to a fixed set of shapes (aspect-ratio buckets), so that they can be batched.
"""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from xbackend.spec.table import (
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Table,
    setting,
)


def _validate_size(text: str) -> str:
    """Accept WIDTHxHEIGHT, where each number is from 1 to 99999."""
    if not re.fullmatch(r"[1-9]\d{0,4}x[1-9]\d{0,4}", text):
        raise ValueError(f'has "{text}", but a size is WIDTHxHEIGHT, such as "1360x768"')
    return text


def _validate_bucket(text: str) -> str:
    """Accept WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES, where each number is from 1 to 99999."""
    if not re.fullmatch(r"[1-9]\d{0,4}(x[1-9]\d{0,4}){1,2}", text):
        raise ValueError(
            f'has "{text}", but a size is WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES, such as "1360x768" or "1360x768x81"'
        )
    return text


Size = Annotated[str, AfterValidator(_validate_size)]
Bucket = Annotated[str, AfterValidator(_validate_bucket)]
FrameRate = Annotated[float, Field(gt=0, le=1000)]
#: What happens to the samples that are left over in a bucket after its last full batch of an epoch.
LastBatch = Literal["carry", "fill", "drop"]


class PixelSize(NamedTuple):
    width: int
    height: int


def parse_pixel_size(size: str) -> PixelSize:
    """Parse a size such as "1360x768". A trailing frame count, as in "1360x768x81", is ignored."""
    width, height, *_ = size.split("x")
    return PixelSize(int(width), int(height))


def _as_list(value: object) -> object:
    """Wrap a single value in a list, so that `frames = 17` means `frames = [17]`."""
    if value is None or isinstance(value, list):
        return value
    return [value]


class DiffusionData(Table):
    """The keys of `[data]` for images and videos."""

    captions: NonEmptyStr | None = setting(None, "This file lists the captions, where `path` is a list of files.")
    images: NonEmptyStr | None = setting(
        None,
        "This file lists the first frames for image-to-video, where `path` is a list of files.",
        if_absent="each clip's own",
    )
    folder: NonEmptyStr | None = setting(
        None, "The paths inside a list or a manifest start at this folder.", if_absent="the list's or manifest's own"
    )
    file_key: NonEmptyStr | None = setting(None, "This column of a manifest names the files.", if_absent="a usual name")
    caption_prefix: str = setting("", "This text is put before every caption, exactly as it is written.")
    default_caption: str | None = setting(
        None, "A file without a caption gets this one, which may be empty. Without this key, such a file is skipped."
    )
    empty_captions: Literal["missing", "keep"] = setting(
        "missing",
        'With `"missing"`, a blank caption counts as none. With `"keep"` it is trained as it is, after '
        "`caption_prefix`.",
    )
    captions_json: Literal["first", "only"] = setting(
        "first",
        'With `"first"`, a folder\'s `captions.json` is the first place to look for a caption. With `"only"`, a '
        "file that it does not name has no caption.",
    )
    clean_captions: bool = setting(
        False,
        "With true, captions and prompts are put in lower case and lose links, markup and Chinese, as in PixArt and "
        "Open-Sora-Plan.",
    )
    caption_tokens: PositiveInt | None = setting(
        None, "Captions are cut or padded to this many tokens.", if_absent="the model's"
    )
    llama_tokens: PositiveInt | None = setting(
        None,
        "For HiDream's Llama encoder alone, captions are cut or padded to this many tokens.",
        if_absent="`caption_tokens`",
    )
    repeats: PositiveInt = setting(
        1, "Each sample comes this many times per epoch. A path's own `repeats` replaces this value."
    )
    folder_repeats: bool = setting(
        True,
        "A folder named like `10_name` [repeats its files](media-data.md#repeats) 10 times. The job must state this "
        "key where other samples are in folders without a count.",
    )
    folder_manifests: bool = setting(
        True,
        "A folder that holds `metadata.csv`, `metadata.jsonl`, `metadata.parquet` or `videos.txt` is read through "
        "that file, and captions are looked for in [other usual places](media-data.md#naming-the-files).",
    )
    subfolders: bool = setting(
        True, "A folder is read with its subfolders. With false, only the files directly in it are read."
    )
    sizes: Annotated[list[Bucket], Field(min_length=1)] | None = setting(
        None,
        'The buckets have these sizes, each as `"WIDTHxHEIGHT"`, or all as `"WIDTHxHEIGHTxFRAMES"` in place of '
        "`frames`.",
        if_absent="[each file's shape](media-data.md#buckets), up to the model's area",
    )
    resolutions: Annotated[list[PositiveInt], Field(min_length=1)] | None = setting(
        None, "The buckets have these areas, each given as the side of a square, in place of `sizes`."
    )
    aspect_ratios: Annotated[list[Annotated[float, Field(ge=0.01, le=100)]], Field(min_length=1)] | None = setting(
        None,
        "The buckets of each resolution have these ratios of width to height.",
        if_absent="the usual ones from 1:8 to 8:1",
    )
    fit: Literal["crop", "stretch"] = setting(
        "crop", 'A picture is fitted to its bucket by `"crop"` or by `"stretch"`.'
    )
    last_batch: LastBatch = setting(
        "carry",
        'With `"carry"`, a [bucket\'s](media-data.md#buckets) samples that fill no batch go into its next one. The '
        'other choices are `"fill"` and `"drop"`.',
    )
    frames: Annotated[list[PositiveInt], Field(min_length=1)] | None = setting(
        None, "The buckets have these lengths in frames. The length 1 takes images.", if_absent="the model's"
    )
    fps: FrameRate | Literal["source"] | None = setting(
        None,
        'Videos are resampled to this frame rate. `"source"` takes each file\'s frames as they come.',
        if_absent="the model's",
    )
    fps_mode: Literal["resample", "stride"] = setting(
        "resample",
        '`"resample"` reaches `fps` exactly. `"stride"` takes every n-th frame of a video, for the n that comes '
        "nearest to `fps`.",
    )
    skip_frames: NonNegativeInt = setting(0, "This many of a video's own first frames are passed over.")
    clip_mode: Literal["single_beginning", "single_middle", "multiple_overlapping", "spread"] = setting(
        "single_beginning",
        'Clips are cut from a video as `"single_beginning"`, `"single_middle"`, `"multiple_overlapping"` or '
        '`"spread"`.',
    )
    short_clips: Literal["skip", "pad", "shorten", "spread"] = setting(
        "skip",
        '[A video that fills no bucket](media-data.md#videos) is handled by `"skip"`, `"pad"`, `"shorten"` or '
        '`"spread"`.',
    )
    max_skipped: Proportion = setting(0.1, "The job is refused if more than this share of its files is unusable.")

    _wrap_single_values = field_validator("sizes", "resolutions", "aspect_ratios", "frames", mode="before")(_as_list)

    @field_validator("fps", mode="wrap")
    @classmethod
    def _validate_fps(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Give one message, where pydantic would give one for each member of the union."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(
                f'is {value!r}, but must be a number above 0 and up to 1000, or "source" for each file\'s own rate'
            ) from None


class Prepare(Table):
    """The `[prepare]` table."""

    batch_size: PositiveInt = setting(1, "An encoder takes this many clips or captions per call.")
    vae_tiling: bool | None = setting(
        None,
        "With true, the VAE works in overlapping tiles, which need less memory and [change its "
        "results](diffusion.md#latents-and-captions). With false it never does.",
        if_absent="untiled where that fits",
    )
    vae_slicing: bool = setting(True, "The VAE takes a batch one clip at a time.")
    file_timeout_seconds: PositiveFloat = setting(120.0, "A file that takes longer than this to decode is skipped.")


class Diffusion(Table):
    """The `[diffusion]` table."""

    caption_dropout: Proportion = setting(0.0, "A sample loses its caption with this chance.")
    dropped_caption: Literal["empty", "zeros"] = setting(
        "empty", 'A sample that has lost its caption gets the embedding of no text with `"empty"`, or gets `"zeros"`.'
    )
    timesteps: Literal["uniform", "logit_normal"] | None = setting(
        None, 'Noise levels are drawn from a `"uniform"` or a `"logit_normal"` distribution.', if_absent="the model's"
    )
    sigmoid_scale: PositiveFloat = setting(
        1.0, 'The logit of a `"logit_normal"` noise level has this standard deviation.'
    )
    shift: PositiveFloat | None = setting(None, "A shift S moves a noise level t to S t / (1 + (S - 1) t).")
    resolution_shift: bool = setting(
        False, "With true, the shift follows the image's number of tokens by Flux's rule, unless `shift` is set."
    )
    posterior: Literal["sample", "mean"] = setting(
        "sample",
        'With `"sample"`, latents are drawn from the VAE\'s posterior at each use. With `"mean"` they are its mean.',
    )
    snr_gamma: PositiveFloat | None = setting(
        None, "A sample's loss is weighted by min(SNR, gamma) / (SNR + 1), as in Min-SNR."
    )
    noise_offset: NonNegativeFloat = setting(
        0.0, "A constant with this standard deviation is added to each channel's noise."
    )
    image_dropout: Proportion = setting(0.0, "The first frame's latents become zeros with this chance.")
    image_noise_draws: Annotated[int, Field(ge=0, le=64)] = setting(
        4, "Each first frame is encoded this many times, with other noise each time. 0 encodes it without noise."
    )


class GenerationSettings(Table):
    """The keys of `[sample]` that say how one sample is generated. `xb sample` has them as options too."""

    negative_prompt: str = setting("", "Guidance steers away from this prompt.")
    size: Size | None = setting(
        None,
        'A sample has this size, as `"WIDTHxHEIGHT"`.',
        if_absent="the first of `data.sizes`, the squarest of the first resolution, or the model's",
    )
    frames: PositiveInt | None = setting(None, "A sample has this many frames.", if_absent="the most of `data.frames`")
    fps: FrameRate | None = setting(
        None, "A generated video plays at this frame rate.", if_absent="`data.fps`, or else the model's"
    )
    steps: Annotated[int, Field(ge=1, le=1000)] | None = setting(
        None, "A sample is denoised in this many steps.", if_absent="[the model's](diffusion.md#families)"
    )
    guidance_scale: Annotated[float, Field(ge=1)] | None = setting(
        None, "Guidance has this strength. 1 turns it off.", if_absent="the model's"
    )
    seed: Annotated[int, Field(ge=0, le=2**63)] = setting(0, "The seed decides a sample's starting noise.")


class SampleSettings(GenerationSettings):
    """The `[sample]` table."""

    prompts: list[str] = setting([], "A sample is generated for each of these prompts.")
    images: list[NonEmptyStr] = setting([], "For image-to-video, each prompt starts from one of these first frames.")
    every_steps: PositiveInt | None = setting(None, "Samples are generated after every so many updates.")
    every_epochs: PositiveFloat | None = setting(
        None, "Samples are generated after every so many epochs. A fraction is allowed."
    )
    at_start: bool = setting(False, "With true, samples are also generated before the first update.")

    _wrap_single_values = field_validator("prompts", "images", mode="before")(_as_list)
