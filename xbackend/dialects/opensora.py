"""Import the flags of Open-Sora-Plan's trainer, and of its fork for autoregressive pyramid flow.

Only the fork's model can be trained. Any other is imported so that it can be checked.
"""

from xbackend.dialects import common, diffusers_style, diffusion_models
from xbackend.dialects.draft import JobDraft, SourcedValue, trainer_default
from xbackend.dialects.settings import FlagMapping, Names, Settings, UnmappedFlags
from xbackend.dialects.side_files import read_lines
from xbackend.dialects.values import as_float, as_int, as_path, as_positive_int, as_text

_MAPPED = (
    *diffusers_style.MAPPED,
    FlagMapping("learning-rate", "optimizer.lr", as_float, default=1e-4),
    FlagMapping("adam-weight-decay", "optimizer.weight_decay", as_float, default=0.01),
    FlagMapping("train-batch-size", "train.micro_batch_size", as_positive_int, default=1),
    FlagMapping("seed", "train.seed", as_int),
    FlagMapping("cfg", "diffusion.caption_dropout", as_float, default=0.1),
    FlagMapping("train-fps", "data.fps", as_float, default=24),
    FlagMapping("checkpointing-steps", "checkpoint.every_steps", as_positive_int, default=500),
    FlagMapping("sp-size", "parallel.cp", as_positive_int, default=1),
)
_UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOGGING_REASON: (
            "report-to",
            "logging-dir",
            "log-*",
            "proj-name",
            "enable-tracker",
            "trained-data-global-step",
        ),
        common.LOADING_REASON: (
            "dataloader-num-workers",
            "cache-dir",
            "dataset",
            "drop-short-ratio",
            "group-data",
            "enable-stable-fp32",
            "use-decord",
        ),
        common.KERNELS_REASON: ("attention-mode", "local-rank", "foreach-ema", "offload-ema", "compile"),
        "a run resumes from its own newest checkpoint": "start-from-middle",
    },
    unsupported={
        "it is for a model or an objective that xbackend does not have": (
            "sparse*",
            "skip-connection",
            "*mask*",
            "ae*",
            "text-encoder-name*",
            "interpolation-*",
            "use-rope",
            "prediction-type",
            "v1-5-scheduler",
            "rescale-*",
            "snr-gamma",
            "noise-offset",
            "rf-scheduler",
            "cogvideox-scheduler",
            "weighting-scheme",
            "max-hxw",
            "min-hxw",
            "hw-stride",
            "force-resolution",
            "use-image-num",
            "vae-*",
            "enable-tiling",
            "tile-*",
            "pretrained",
            "video-*",
            "image-data",
            "data-path",
        ),
    },
    neutral_values={
        "stages": "3",
        "task": "t2v",
        "frame-per-unit": "1",
        "train-sp-batch-size": "1",
        "lr-num-cycles": "1",
        "speed-factor": ("1.0", "1"),
        "sample-rate": "1",
    },
)
_PYRAMID_MAPPED = (
    FlagMapping("model", "model.source", as_path),
    FlagMapping("ae-path", "model.components.vae", as_path),
    FlagMapping("pretrained", "model.components.transformer", as_path),
    FlagMapping("valid-data", "eval.path", as_path),
)
#: Maps a reason to the flags that have no effect on a pyramid-flow job for that reason.
_PYRAMID_NO_EFFECT: dict[str, Names] = {
    "upstream ignores it for pyramid flow": (
        "snr-gamma",
        "noise-offset",
        "reflow",
        "use-rope",
        "interpolation-scale-*",
        "weighting-scheme",
        "sample-rate",
        "speed-factor",
        "group-frame",
        "group-resolution",
        "use-image-num",
        "ae",
        "text-encoder-name",
        "bucket-name",
    ),
    "upstream ignores it for pyramid flow, and cuts captions at 128 tokens": "model-max-length",
    "upstream ignores it for pyramid flow, and tiles with an overlap of 1/4": ("enable-tiling", "tile-overlap-factor"),
    "every frame of a clip is trained and evaluated with its whole history": ("max-unit-num", "max-history-len"),
}
#: `--evaluation_steps` is capped at this.
_MAX_NOISE_LEVELS = 100
#: The fork divides a batch among its three stages as 1:2:1.
_STAGE_SPLIT_SAMPLES = 4
#: The fork distributes a clip's frames over this many ranks, so with fewer it leaves some frames untrained.
_RANKS_FOR_ALL_FRAMES = 8


def matches_flags(flags: Settings, program: str) -> bool:
    """Return whether the launch has this trainer's own flags, or a batch size and "opensora" in its program."""
    if flags.has("ae", "ae-path", "diffusion-formula"):
        return True
    return "opensora" in program and flags.has("train-batch-size")


def import_job(flags: Settings, draft: JobDraft, program: str) -> None:
    """Fill in the draft from the trainer's flags."""
    flags.copy_all_to_job(_MAPPED)
    draft.put_default("checkpoint.keep", 10)
    common.read_length(flags, step_names="max-train-steps", epoch_names="num-train-epochs", default_epochs=100)
    diffusers_style.read_resume(flags, draft)
    diffusers_style.read_optimizer(flags, draft)
    common.read_betas(flags, draft)
    diffusers_style.read_schedule(flags, draft, default="constant", default_warmup=500)
    common.put_full_recompute(draft, flags.read_switch("gradient-checkpointing"))

    formula = flags.read("diffusion-formula", as_text, default="DDPM")
    if formula and formula.value == "AutoregressivePyramidFlow" and flags.peek_text("model-type") == "flux_arpf":
        flags.read("model-type", as_text)
        draft.put("model.family", formula.with_value("pyramid_flow"))
        _read_pyramid_flow(flags, draft)
    else:
        _read_unsupported_model(flags, draft, formula)

    _read_clip_shape(flags, draft)
    _read_layout(flags, draft)
    _read_lora_or_ema(flags)
    flags.report_unread(_UNMAPPED)


def _read_unsupported_model(flags: Settings, draft: JobDraft, formula: SourcedValue | None) -> None:
    """Stop the job from training, and read enough that its data can still be checked."""
    model = flags.read("model", as_text, optional=True) or formula
    message = (
        "the model cannot be trained: of this trainer's models, "
        "only the flux_arpf one for AutoregressivePyramidFlow is supported"
    )
    draft.add_error("model.family", message, model.location if model else None)

    flags.copy_to_job("model-max-length", "data.caption_tokens", as_positive_int)
    flags.copy_to_job("data", "data.path", as_path)
    draft.put_default("optimizer.decay_1d", True)


def _read_clip_shape(flags: Settings, draft: JobDraft) -> None:
    """Set `data.frames` and `data.sizes`. `--max_image_size` takes precedence over the width and the height."""
    diffusion_models.put_frames(draft, flags.read("num-frames", as_positive_int, default=65, key="data.frames"))

    side = flags.read("max-image-size", as_positive_int, key="data.sizes")
    if side:
        diffusion_models.put_size(draft, side, side)
    elif not flags.has("max-hxw"):
        width = flags.read("max-width", as_positive_int, default=240, key="data.sizes")
        height = flags.read("max-height", as_positive_int, default=320, key="data.sizes")
        diffusion_models.put_size(draft, width, height)


def _read_layout(flags: Settings, draft: JobDraft) -> None:
    """Read the engine, and the factor by which sequence parallelism enlarges the micro-batch."""
    uses_deepspeed = flags.read_switch("use-deepspeed")
    if uses_deepspeed:
        draft.fallbacks["parallel.engine"] = uses_deepspeed.with_value("deepspeed")

    if draft.get("parallel.cp", 1) > 1:
        factor = flags.read("train-sp-batch-size", as_positive_int, default=1)
        if factor and factor.value > 1:
            batch = draft.values.pop("train.micro_batch_size", trainer_default(1))
            enlarged = batch.value * factor.value
            draft.put_derived("train.micro_batch_size", enlarged, "times --train_sp_batch_size", source=batch)


def _read_lora_or_ema(flags: Settings) -> None:
    """Read the LoRA, or else the EMA, which the trainer supports only in full fine-tuning."""
    uses_lora = flags.read_switch("lora")
    if uses_lora:
        flags.copy_to_job("rank", "lora.rank", as_positive_int, default=128)
        flags.copy_to_job("lora-alpha", "lora.alpha", as_float, default=128)

    uses_ema = flags.read_switch("use-ema")
    if uses_ema and not uses_lora:
        flags.copy_to_job("ema-decay", "ema.decay", as_float, default=0.999)
        flags.copy_to_job("ema-start-step", "ema.start_step", as_int, default=0)
    flags.mark_no_effect(("ema-*", "rank", "lora-alpha"), "the feature that it configures is off")


def _read_pyramid_flow(flags: Settings, draft: JobDraft) -> None:
    """Read the fork's model, data and evaluation."""
    flags.copy_all_to_job(_PYRAMID_MAPPED)
    diffusion_models.put_preset_for_missing_weights(draft, [flags.peek_text("model")], hint_source="--model_type")
    _read_pyramid_data(flags, draft)

    if "eval.path" in draft.values:
        _read_pyramid_evaluation(flags, draft)
    flags.mark_no_effect(("evaluation-*", "max-num-evaluate-samples"), "there is no --valid_data")

    for reason, names in _PYRAMID_NO_EFFECT.items():
        flags.mark_no_effect(names, reason)
    _report_pyramid_differences(flags, draft)


def _read_pyramid_data(flags: Settings, draft: JobDraft) -> None:
    """Read the CSV files that list the clips, and set the keys that reproduce how the fork loads them."""
    data = flags.read("data", as_path, key="data.path")
    if data:
        draft.put("data.path", _list_manifests(draft, data))
        draft.put_derived("data.folder", ".", "a manifest's paths start at the working folder")

    draft.put_default("data.folder_repeats", False)
    draft.put_default("data.last_batch", "drop", "upstream drops each bucket's last partial global batch")
    draft.put_default("prepare.vae_tiling", True, "upstream always tiles")
    draft.put_default("data.clean_captions", True, "upstream lowercases and strips links, markup and Chinese")
    draft.put_default("data.fps_mode", "stride", "upstream takes every n-th frame")


def _list_manifests(draft: JobDraft, data: SourcedValue) -> SourcedValue | None:
    """Return the CSV files of `--data`, which names them directly or names a `.txt` file that lists them."""
    if " " in data.value:
        return data.with_value(data.value.split())
    if not data.value.endswith(".txt"):
        return data

    manifests = read_lines(draft, data.value)
    if manifests is None:
        draft.add_error("data.path", f"{data.value} is not here, so its CSV files are unknown", data.location)
        return None
    return data.with_value(manifests)


def _read_pyramid_evaluation(flags: Settings, draft: JobDraft) -> None:
    """Fill in `[eval]`. `--evaluation_steps N` becomes the midpoints of N equal ranges of the noise level."""
    flags.copy_to_job("evaluation-every", "eval.every_steps", as_positive_int, default=1000)
    flags.copy_to_job("max-num-evaluate-samples", "eval.max_samples", as_positive_int, default=5)

    evaluation_steps = flags.read("evaluation-steps", as_positive_int, default=5)
    if evaluation_steps:
        count = min(evaluation_steps.value, _MAX_NOISE_LEVELS)
        midpoints = [round((index + 0.5) / count, 4) for index in range(count)]
        draft.put("eval.noise_levels", evaluation_steps.with_value(midpoints))
    draft.put_derived("eval.at_start", True, "upstream evaluates after its first update")


def _report_pyramid_differences(flags: Settings, draft: JobDraft) -> None:
    """Report where the fork would not do what its flags say."""
    batch = draft.values.get("train.micro_batch_size")
    message = "the frames, size and batch are those of the flags. Upstream takes them from a table in its code"
    draft.note(message, batch.location if batch else None)

    if batch and batch.value % _STAGE_SPLIT_SAMPLES:
        message = f"a batch of {batch.value} cannot hold upstream's 1:2:1 split of stages. Here they take turns"
        draft.note(message, batch.location)

    if draft.world_size and draft.world_size.value < _RANKS_FOR_ALL_FRAMES:
        processes = draft.world_size.value
        draft.note(f"with {processes} process(es), upstream would train only some frames. Here all are trained")

    height = flags.peek_text("max-height")
    if "768" in draft.get("output.dir", "") and height not in ("", "768"):
        message = f"the output folder is named for 768p, but --max_height is {height}"
        draft.warn(message, draft.values["output.dir"].location)

    if draft.get("train.precision") == "bf16":
        message = "the weights have fp32 masters, where upstream updates them in bf16"
        draft.note(message, draft.values["train.precision"].location)
