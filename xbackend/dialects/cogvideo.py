"""Import the flags of CogVideo's two trainers: the newer `finetune` one, and the older diffusers-style one."""

import re
from dataclasses import dataclass, replace

from xbackend.dialects import common, diffusers_style, diffusion_models
from xbackend.dialects.cogvideo_validation import read_validation
from xbackend.dialects.draft import JobDraft
from xbackend.dialects.settings import FlagMapping, Settings, UnmappedFlags
from xbackend.dialects.side_files import join_path
from xbackend.dialects.values import (
    Setting,
    as_bool,
    as_float,
    as_int,
    as_ints,
    as_lowercase,
    as_path,
    as_positive_int,
    as_text,
    as_words,
)


@dataclass(frozen=True)
class _TrainerVersion:
    """The flags and the defaults in which the two trainers differ."""

    flags: tuple[FlagMapping, ...]
    epochs: int
    optimizer: str
    scheduler: str
    warmup_steps: int
    recomputes: bool
    lora_alpha: int
    #: The default dropout of an image-to-video model's conditioning image. None keeps xbackend's default.
    image_dropout: float | None


_FINETUNE_TRAINER = _TrainerVersion(
    flags=(
        FlagMapping(("batch-size", "train-batch-size"), "train.micro_batch_size", as_positive_int, default=1),
        FlagMapping("checkpointing-limit", "checkpoint.keep", as_positive_int, default=10),
        FlagMapping("learning-rate", "optimizer.lr", as_float, default=2e-5),
        FlagMapping("seed", "train.seed", as_int, default=42),
        FlagMapping("checkpointing-steps", "checkpoint.every_steps", as_positive_int, default=200),
        FlagMapping("enable-tiling", "prepare.vae_tiling", as_bool, default=True),
        FlagMapping("enable-slicing", "prepare.vae_slicing", as_bool, default=True),
    ),
    epochs=10,
    optimizer="adamw",
    scheduler="constant_with_warmup",
    warmup_steps=100,
    recomputes=True,
    lora_alpha=64,
    image_dropout=None,
)
_DIFFUSERS_TRAINER = _TrainerVersion(
    flags=(
        FlagMapping(("train-batch-size", "batch-size"), "train.micro_batch_size", as_positive_int, default=4),
        FlagMapping("skip-frames-start", "data.skip_frames", as_int),
        FlagMapping("learning-rate", "optimizer.lr", as_float, default=1e-4),
        FlagMapping("seed", "train.seed", as_int),
        FlagMapping("checkpointing-steps", "checkpoint.every_steps", as_positive_int, default=500),
        FlagMapping("enable-tiling", "prepare.vae_tiling", as_bool, default=False),
        FlagMapping("enable-slicing", "prepare.vae_slicing", as_bool, default=False),
        FlagMapping("fps", "sample.fps", as_float),
        FlagMapping("id-token", "data.caption_prefix", as_text),
    ),
    epochs=1,
    optimizer="adam",
    scheduler="constant",
    warmup_steps=500,
    recomputes=False,
    lora_alpha=128,
    image_dropout=0.05,
)
_MAPPED = (
    *diffusers_style.MAPPED,
    FlagMapping(("model-path", "pretrained-model-name-or-path"), "model.source", as_path),
    FlagMapping(("weight-decay", "adam-weight-decay"), "optimizer.weight_decay", as_float, default=1e-4),
    FlagMapping("gen-fps", "sample.fps", as_float),
    FlagMapping("guidance-scale", "sample.guidance_scale", as_float),
)
_UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOGGING_REASON: ("report-to", "logging-dir", "tracker-name"),
        common.LOADING_REASON: (
            "low-vram",
            "vae-mini-batch",
            "num-workers",
            "dataloader-num-workers",
            "pin-memory",
            "cache-dir",
        ),
        "this is read from the model's config": ("model-name", "model-type", "revision", "variant"),
        "nothing is uploaded": ("push-to-hub", "hub-*"),
        "the feature that it configures is off": (
            "validation-*",
            "num-validation-videos",
            "use-dynamic-cfg",
            "rank",
            "lora-alpha",
            "target-modules",
        ),
    },
    neutral_values={
        "lr-num-cycles": "1",
        "lr-power": ("1.0", "1"),
        "skip-frames-start": "0",
        "skip-frames-end": "0",
        "video-repeat": "1",
    },
)
_MODEL_NAME_FLAGS = ("model-name", "model-type", "model-path", "pretrained-model-name-or-path")
#: Each of these flags names a list in the data's folder, with a line for each sample.
_LIST_FLAGS = {"video-column": "data.path", "caption-column": "data.captions", "image-column": "data.images"}
#: At most this many heights, and this many widths, are read from the bucket flags.
_MAX_BUCKETS_PER_SIDE = 50


@dataclass(frozen=True)
class _Resolution:
    frames: int
    height: int
    width: int


def matches_flags(flags: Settings, program: str) -> bool:
    """Return whether the launch has CogVideo's own flags, or a batch size and "cogvideo" in its program or model."""
    if flags.has("train-resolution", "video-column"):
        return True
    names = program + flags.peek_text("pretrained-model-name-or-path") + flags.peek_text("model-path")
    return "cogvideo" in names.lower() and flags.has("*batch-size")


def import_job(flags: Settings, draft: JobDraft, program: str) -> None:
    """Fill in the draft from the flags of either trainer."""
    is_diffusers_trainer = flags.has("pretrained-model-name-or-path", "instance-data-root", "max-num-frames")
    version = _DIFFUSERS_TRAINER if is_diffusers_trainer else _FINETUNE_TRAINER

    draft.put_derived("model.family", "cogvideox", "the trainer is CogVideo's")
    flags.copy_all_to_job(_MAPPED + version.flags)
    _read_model(flags, draft, program, version=version)
    _read_optimization(flags, draft, version)
    _read_lora(flags, draft, program, version=version)
    diffusers_style.read_resume(flags, draft)

    _read_data_lists(flags, draft)
    _read_resize_mode(flags, draft, crops_by_default="image_to_video" in program)
    _read_clips(flags, draft, version)
    read_validation(flags, draft)
    flags.report_unread(_UNMAPPED)


def _read_model(flags: Settings, draft: JobDraft, program: str, *, version: _TrainerVersion) -> None:
    """Infer the CogVideoX variant, and whether it is image-to-video, from the program's name and the model flags."""
    names = [program.replace("image_to_video", "i2v")]
    names += [flags.peek_text(name) for name in _MODEL_NAME_FLAGS]
    description = " ".join(names)

    # The older trainer, and a --model_name without 1.5, are for the first version of the model.
    is_first_version = version is _DIFFUSERS_TRAINER or flags.has("model-name")
    fallback_hint = "cogvideox-5b" if is_first_version else ""
    hints = [description.replace("/", " "), fallback_hint]
    diffusion_models.put_preset_for_missing_weights(draft, hints, hint_source="the flags")

    takes_image = "i2v" in description.lower()
    if flags.has("model-type"):
        takes_image = flags.peek_text("model-type") == "i2v"

    default_dropout = None
    if takes_image:
        diffusion_models.put_cogvideox_image_scaling(draft)
        default_dropout = version.image_dropout
    flags.copy_to_job("noised-image-dropout", "diffusion.image_dropout", as_float, default=default_dropout)


def _read_optimization(flags: Settings, draft: JobDraft, version: _TrainerVersion) -> None:
    """Read the run's length, the optimizer, the schedule and recomputation."""
    common.read_length(
        flags,
        step_names=("train-steps", "max-train-steps"),
        epoch_names=("train-epochs", "num-train-epochs"),
        default_epochs=version.epochs,
    )
    diffusers_style.read_optimizer(flags, draft, default=version.optimizer)
    common.read_betas(
        flags, draft, beta1_names=("beta1", "adam-beta1"), beta2_names=("beta2", "adam-beta2"), default_beta2=0.95
    )
    diffusers_style.read_schedule(flags, draft, default=version.scheduler, default_warmup=version.warmup_steps)

    recomputes = flags.read_switch("gradient-checkpointing", default=version.recomputes)
    common.put_full_recompute(draft, recomputes)
    if version is _FINETUNE_TRAINER and not recomputes:
        draft.note("upstream parses any value of this flag as true, and would recompute", recomputes.location)
    draft.put_default("optimizer.decay_1d", True)


def _read_lora(flags: Settings, draft: JobDraft, program: str, *, version: _TrainerVersion) -> None:
    """Read the LoRA's flags, unless the whole model is trained."""
    default_type = "lora" if "lora" in program or flags.has("rank") else "sft"
    training_type = flags.read("training-type", as_lowercase, default=default_type)
    if not training_type or training_type.value == "sft":
        return

    if training_type.value != "lora":
        draft.add_unsupported_error(training_type, "the supported training types are lora and sft")
    if training_type.value == "lora" or flags.has("rank"):
        flags.copy_to_job("rank", "lora.rank", as_positive_int, default=128)
        flags.copy_to_job("target-modules", "lora.targets", as_words)
        flags.copy_to_job("lora-alpha", "lora.alpha", as_float, default=version.lora_alpha)


def _read_data_lists(flags: Settings, draft: JobDraft) -> None:
    """Read the paths of the lists of videos, captions and images."""
    root = flags.read(("data-root", "instance-data-root"), as_path, key="data.path")
    for flag, key in _LIST_FLAGS.items():
        list_name = flags.read(flag, as_path, key=key)
        draft.put(key, join_path(root, list_name))

    if root is None and draft.has_error("data.path"):
        _advise_on_unknown_root(flags, draft)


def _advise_on_unknown_root(flags: Settings, draft: JobDraft) -> None:
    """Improve the advice in the error for a `--data_root` whose value is unknown.

    `--set data.path=FOLDER` is offered only if the lists have the names that xbackend finds by itself, `videos.txt` and
    `prompts.txt` or `prompt.txt`. Otherwise the captions get an error of their own.
    """
    error = draft.unsettled["data.path"]
    captions = flags.peek_text("caption-column")
    has_usual_lists = (
        flags.peek_text("video-column") == "videos.txt"
        and captions in ("prompt.txt", "prompts.txt")
        and not flags.peek_text("image-column")
    )

    fix = "--set flags.data-root=FOLDER"
    if has_usual_lists:
        fix += ", or --set data.path=FOLDER"
    elif captions:
        draft.add_error("data.captions", f"{captions} is under an unknown folder", error.location, fix=error.fix)
    draft.unsettled["data.path"] = replace(error, fix=fix)


def _read_resize_mode(flags: Settings, draft: JobDraft, *, crops_by_default: bool) -> None:
    """Read whether a video is cropped or stretched to the training's size."""
    default_mode = "center" if crops_by_default else None
    mode = flags.read("video-reshape-mode", as_lowercase, default=default_mode)
    if not mode:
        draft.put_default("data.fit", "stretch")
    elif mode.value == "center":
        draft.put("data.fit", mode.with_value("crop"))
    else:
        if crops_by_default or mode.value == "random":
            draft.add_unsupported_error(mode, "a clip is cropped in the middle, or stretched")
        draft.put("data.fit", mode.with_value("stretch"))


def _read_clips(flags: Settings, draft: JobDraft, version: _TrainerVersion) -> None:
    """Read the clips' frame counts and sizes, and set the keys that reproduce how the trainer cuts clips."""
    draft.put_default("data.clip_mode", "spread")
    draft.put_default("data.fps", "source", "upstream ignores a video's frame rate")
    draft.put_default("data.folder_repeats", False)
    draft.put_default("data.last_batch", "fill", "upstream ends an epoch with an update on the samples that are left")

    if flags.has("frame-buckets", "height-buckets"):
        draft.put_default("data.short_clips", "pad")
        _read_buckets(flags, draft)
    elif version is _DIFFUSERS_TRAINER:
        draft.put_default("data.short_clips", "shorten")
        diffusion_models.put_frames(draft, flags.read("max-num-frames", as_positive_int, default=49, key="data.frames"))
        width = flags.read("width", as_positive_int, default=720, key="data.sizes")
        height = flags.read("height", as_positive_int, default=480, key="data.sizes")
        diffusion_models.put_size(draft, width, height)
    else:
        draft.put_default("data.short_clips", "pad")
        resolution = flags.read("train-resolution", _as_resolution, key="data.sizes")
        if resolution:
            shape = resolution.value
            diffusion_models.put_frames(draft, resolution.with_value(shape.frames))
            draft.put("data.sizes", resolution.with_value([f"{shape.width}x{shape.height}"]))


def _read_buckets(flags: Settings, draft: JobDraft) -> None:
    """Set `data.frames` and `data.sizes` from the bucket flags. Every height is combined with every width."""
    frames = flags.read("frame-buckets", as_ints, key="data.frames")
    heights = flags.read("height-buckets", as_ints, key="data.sizes")
    widths = flags.read("width-buckets", as_ints, key="data.sizes")
    diffusion_models.put_frames(draft, frames)
    flags.mark_no_effect("max-num-frames", "the buckets are given")
    if not heights or not widths:
        return

    sizes = []
    for height in heights.value[:_MAX_BUCKETS_PER_SIDE]:
        sizes += [f"{width}x{height}" for width in widths.value[:_MAX_BUCKETS_PER_SIDE]]
    draft.put("data.sizes", widths.with_value(sizes))


def _as_resolution(setting: Setting) -> _Resolution:
    """Parse `--train_resolution`, such as `49x480x720` for frames, height and width."""
    text = as_text(setting)
    if not re.fullmatch(r"([1-9][0-9]{0,4}x){2}[1-9][0-9]{0,4}", text):
        raise ValueError("FRAMESxHEIGHTxWIDTH")
    frames, height, width = text.split("x")
    return _Resolution(int(frames), int(height), int(width))
