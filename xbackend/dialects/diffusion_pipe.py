"""Import diffusion-pipe's main TOML file: its model, its adapter, its intervals and its evaluation.

The file's keys are read like flags, by dotted and hyphenated name.
"""

import math
from pathlib import PurePath
from statistics import NormalDist

from xbackend.dialects import common, diffusion_models
from xbackend.dialects.diffusion_pipe_dataset import put_directory_defaults, read_dataset
from xbackend.dialects.diffusion_pipe_optimizer import read_optimizer, read_schedule
from xbackend.dialects.draft import JobDraft
from xbackend.dialects.settings import FlagMapping, Settings, UnmappedFlags
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import (
    as_any,
    as_bool,
    as_float,
    as_int,
    as_lowercase,
    as_path,
    as_positive_int,
    as_precision,
)

#: Maps each supported family to the blocks in which diffusion-pipe adds a LoRA to every linear layer.
_LORA_TARGETS = {
    "hidream": ["block.*"],
    "flux": ["transformer_blocks.*", "single_transformer_blocks.*"],
    "wan": ["blocks.*"],
}
_FLUX_CAPTION_TOKENS = 512
_HIDREAM_T5_TOKENS = 128
_WAN_FPS = 16
_SKYREELS_FPS = 24
#: A run that writes more exports than this gets a warning.
_MANY_EXPORTS = 100
_MAPPED = (
    FlagMapping("output-dir", "output.dir", as_path),
    FlagMapping("micro-batch-size-per-gpu", "train.micro_batch_size", as_positive_int, default=1),
    FlagMapping("gradient-accumulation-steps", "train.accumulation_steps", as_positive_int, default=1),
    FlagMapping("pipeline-stages", "parallel.pp", as_positive_int, default=1),
    FlagMapping("partition-method", "parallel.partition", as_lowercase, default="parameters"),
    FlagMapping("gradient-clipping", "optimizer.clip_grad_norm", as_float, default=1.0),
    FlagMapping("blocks-to-swap", "memory.swap_blocks", as_int),
    FlagMapping("save-every-n-epochs", "export.every_epochs", as_float),
    FlagMapping("save-every-n-steps", "export.every_steps", as_positive_int),
    FlagMapping("save-dtype", "export.dtype", as_precision),
    FlagMapping("checkpoint-every-n-epochs", "checkpoint.every_epochs", as_float),
    FlagMapping("checkpoint-every-n-minutes", "checkpoint.every_minutes", as_float),
    FlagMapping("caching-batch-size", "prepare.batch_size", as_positive_int),
    FlagMapping("steps-per-print", "output.log_every_steps", as_positive_int),
    FlagMapping("uncond-fraction", "diffusion.caption_dropout", as_float),
    FlagMapping("model.dtype", "train.precision", as_precision),
    FlagMapping("model.timestep-sample-method", "diffusion.timesteps", as_lowercase, default="logit_normal"),
    FlagMapping("model.sigmoid-scale", "diffusion.sigmoid_scale", as_float),
    FlagMapping("model.shift", "diffusion.shift", as_float),
    FlagMapping("model.flux-shift", "diffusion.resolution_shift", as_bool),
    FlagMapping("model.llama3-4bit", "memory.text_encoder_4bit", as_bool),
)
_UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOGGING_REASON: ("monitoring.*", "logging-steps", "x-axis-examples"),
        common.LOADING_REASON: ("map-num-proc", "model.cache-text-embeddings"),
        "a run resumes automatically, and its cache detects changed files": (
            "resume-from-checkpoint",
            "regenerate-cache",
        ),
        common.KERNELS_REASON: ("compile", "reentrant-activation-checkpointing"),
        "an evaluation uses the training's batch and blocks": (
            "eval-*batch*",
            "eval-gradient-*",
            "disable-block-swap-for-eval",
        ),
    },
    unsupported={
        "a job has one micro-batch size": "image-micro-batch-size-per-gpu",
        "an update is made once, from the gradients of the whole batch": "optimizer.gradient-release",
        "the 8-bit AdamW does not clip its updates": "optimizer.stabilize",
        "the betas are given as numbers": "optimizer.beta2-half-life",
        "all noise levels are trained": ("model.min-t", "model.max-t"),
        "the loss is the mean squared error": ("huber-delta", "pseudo-huber-c", "smooth-l1-beta"),
        "FLUX.1-dev is trained at a guidance of 1": ("model.guidance", "model.bypass-guidance-embedding"),
        "a text encoder has the job's precision": "model.text-encoder-fp8",
        "each entry must be a table with a config": "eval-datasets",
    },
    neutral_values={"model.guidance": ("1.0", "1"), "model.max-t": ("1.0", "1")},
)
#: The flags of `train.py` itself, other than `--config`.
UNMAPPED_LAUNCH_FLAGS = UnmappedFlags(
    no_effect={
        "a run resumes automatically, and its cache detects changed files": (
            "resume-from-checkpoint",
            "*regenerate-cache",
            "trust-cache",
        ),
        "`xb train` starts its own workers": ("deepspeed", "local-rank", "master-port", "i-know-what-i-am-doing"),
    },
    unsupported={"`xb prepare` encodes without training": "cache-only"},
)


def matches_launch(flags: Settings) -> bool:
    """Return whether the flags are those of `train.py --deepspeed --config FILE.toml`."""
    return flags.has("deepspeed") and flags.peek_text("config").lower().endswith(".toml")


def matches_config(config: Settings) -> bool:
    """Return whether a TOML file has diffusion-pipe's keys."""
    return config.has("model.type", "micro-batch-size-per-gpu") and config.has("dataset", "output-dir", "epochs")


def import_job(config: Settings, draft: JobDraft) -> None:
    """Fill in the draft from the TOML, and from the dataset files that it names."""
    config.copy_all_to_job(_MAPPED)
    draft.put_derived("parallel.engine", "deepspeed", "the trainer is based on DeepSpeed")
    draft.put_derived("parallel.zero", 0, "upstream shards nothing")

    # With both `max_steps` and `epochs`, the run ends at whichever comes first.
    if config.has("max-steps"):
        config.copy_to_job("epochs", "train.max_epochs", as_float)
    common.read_length(config, step_names="max-steps", epoch_names="epochs", default_epochs=1)

    recomputes = config.read("activation-checkpointing", as_any, default=False)
    if recomputes is not None:
        common.put_full_recompute(draft, recomputes)
    _read_interval_in_samples(config, draft, name="save-every-n-examples", key="export.every_steps")

    read_schedule(config, draft)
    _read_model(config, draft)
    _read_frozen_dtype(config, draft)
    _read_adapter(config, draft)
    read_optimizer(config, draft)
    _read_training_data(config, draft)
    _read_evaluation(config, draft)
    _warn_of_many_exports(draft)
    config.report_unread(_UNMAPPED)


def _read_interval_in_samples(config: Settings, draft: JobDraft, *, name: str, key: str) -> None:
    """Convert an interval from samples to updates. It replaces the same interval in steps, as in the trainer."""
    samples = config.read(name, as_positive_int, key=key)
    if not samples:
        return
    draft.values.pop(key, None)

    stated_name = samples.origin.cause
    global_batch = _compute_global_batch(draft)
    if global_batch is None:
        message = f"{stated_name} cannot be converted to updates, because the global batch is unknown"
        draft.add_error(key, message, samples.location)
        return

    updates = max(samples.value // global_batch, 1)
    draft.put_derived(key, updates, f"{stated_name} / the global batch", source=samples)


def _compute_global_batch(draft: JobDraft) -> int | None:
    """Return the samples per update, or None if the device count is unknown or is too low for one pipeline."""
    if not draft.world_size:
        return None
    replicas: int = draft.world_size.value // draft.get("parallel.pp", 1)
    if replicas == 0:
        return None
    samples_per_replica: int = draft.get("train.micro_batch_size", 1) * draft.get("train.accumulation_steps", 1)
    return replicas * samples_per_replica


def _read_model(config: Settings, draft: JobDraft) -> None:
    """Read the model's family and the paths of its weights."""
    family = config.read("model.type", as_lowercase, key="model.family")
    if not family or family.value not in _LORA_TARGETS:
        message = f"model.type must be one of {', '.join(_LORA_TARGETS)}"
        draft.add_error("model.family", message, family.location if family else None)
        config.mark_no_effect("model.*", "the model cannot be trained")
        return

    draft.put("model.family", family)
    config.copy_to_job(("model.diffusers-path", "model.ckpt-path"), "model.source", as_path)
    config.copy_to_job("model.transformer-path", "model.components.transformer", as_path)
    config.copy_to_job("model.llama3-path", "model.components.text_encoder_4", as_path)

    paths = [config.peek_text(name) for name in ("model.transformer-path", "model.diffusers-path", "model.ckpt-path")]
    diffusion_models.put_preset_for_missing_weights(draft, paths, hint_source="model.type and the paths")

    if family.value == "wan":
        _read_wan_videos(config, draft)
    else:
        config.mark_no_effect("video-clip-mode", "the model takes images only")
    _read_caption_lengths(config, draft, family.value)


def _read_wan_videos(config: Settings, draft: JobDraft) -> None:
    """Set the keys that reproduce how diffusion-pipe cuts and encodes videos for Wan."""
    checkpoint_name = PurePath(config.peek_text("model.ckpt-path")).name
    fps = _SKYREELS_FPS if "skyreels" in checkpoint_name.lower() else _WAN_FPS
    draft.put_default("data.fps", fps, "the model's rate")
    draft.put_default("diffusion.posterior", "mean", "Wan's VAE draws no noise")
    config.copy_to_job("video-clip-mode", "data.clip_mode", as_lowercase, default="single_beginning")


def _read_caption_lengths(config: Settings, draft: JobDraft, family: str) -> None:
    """Set the lengths, in tokens, at which diffusion-pipe truncates captions for this family."""
    llama_length = "model.max-llama3-sequence-length"
    if family == "flux":
        draft.put_default("data.caption_tokens", _FLUX_CAPTION_TOKENS, "upstream's length, for schnell too")

    if family != "hidream":
        config.mark_no_effect(llama_length, "the model has no Llama")
    elif draft.is_set_by_user("data.caption_tokens"):
        config.mark_no_effect(llama_length, "data.caption_tokens is set for all the text encoders")
    else:
        draft.put_default("data.caption_tokens", _HIDREAM_T5_TOKENS, "upstream's length for T5 and CLIP")
        config.copy_to_job(llama_length, "data.llama_tokens", as_positive_int)


def _read_frozen_dtype(config: Settings, draft: JobDraft) -> None:
    """Read the type in which the transformer's frozen weights are stored."""
    dtype = config.read("model.transformer-dtype", as_lowercase)
    if not dtype or dtype.value in ("bfloat16", "float16", "float32"):
        return
    if not dtype.value.startswith("float8"):
        draft.add_unsupported_error(dtype, "frozen weights are stored in float8, or in the job's precision")
        return

    draft.put("memory.frozen_dtype", dtype.with_value("float8"))
    if dtype.value == "float8_e5m2":
        draft.warn("frozen weights are stored as float8_e4m3fn, which rounds less than e5m2", dtype.location)


def _read_adapter(config: Settings, draft: JobDraft) -> None:
    """Read `[adapter]`, with the alpha, the targets and the export format that the trainer fixes."""
    adapter = config.read("adapter.type", as_lowercase)
    if not adapter:
        return
    if adapter.value != "lora":
        draft.add_unsupported_error(adapter, "the only supported adapter is LoRA")

    config.copy_to_job("adapter.rank", "lora.rank", as_positive_int)
    config.copy_to_job("adapter.dropout", "lora.dropout", as_float)
    config.copy_to_job("adapter.init-from-existing", "lora.adapter", as_path)
    rank = draft.values.get("lora.rank")
    if rank:
        draft.put_derived("lora.alpha", rank.value, "upstream sets alpha to the rank", source=rank)

    family = draft.get("model.family")
    draft.put_default("export.format", "diffusers" if family == "flux" else "comfyui")

    # An existing adapter brings its own targets.
    continues_adapter = config.has("adapter.init-from-existing") or draft.is_set_by_user("lora.adapter")
    if family in _LORA_TARGETS and not continues_adapter:
        draft.put_default("lora.targets", _LORA_TARGETS[family], "every linear layer of the blocks")


def _read_training_data(config: Settings, draft: JobDraft) -> None:
    """Read the dataset file that the `dataset` key names."""
    draft.put_default("prepare.vae_tiling", False, "upstream never tiles")
    put_directory_defaults(draft)

    name = config.read("dataset", as_path, key="data.path")
    dataset = open_side_file(draft, name, if_missing="the data and its buckets are unknown", key="data.path")
    if dataset:
        read_dataset(dataset, draft)


def _read_evaluation(config: Settings, draft: JobDraft) -> None:
    """Read the validation data, its intervals and its noise levels."""
    if not config.has("eval-datasets.0.config") and not draft.is_set_by_user("eval.path", "data.split"):
        interval = config.read(("eval-every-n-epochs", "eval-every-n-steps", "eval-before-first-step"), as_any)
        if interval:
            fix = "add them, or --set eval.path=FOLDER"
            draft.warn("evaluation never runs: there are no eval_datasets", interval.location, fix=fix)
        config.mark_no_effect(("eval-every-*", "eval-before-first-step"), "there are no eval_datasets")
        return

    name = config.read("eval-datasets.0.config", as_path, key="eval.path")
    dataset = open_side_file(draft, name, if_missing="the validation data is unknown", key="eval.path")
    if dataset:
        dataset.copy_to_job("directory.0.path", "eval.path", as_path)
    reason = "only the first directory of the first of them is evaluated, in the training's buckets"
    config.mark_no_effect("eval-datasets.*", reason)

    config.copy_to_job("eval-every-n-epochs", "eval.every_epochs", as_float)
    config.copy_to_job("eval-every-n-steps", "eval.every_steps", as_positive_int)
    config.copy_to_job("eval-before-first-step", "eval.at_start", as_bool, default=True)
    _read_interval_in_samples(config, draft, name="eval-every-n-examples", key="eval.every_steps")

    deciles = [_compute_noise_quantile(tenths / 10, draft) for tenths in range(1, 10)]
    draft.put_default("eval.noise_levels", deciles, "the deciles of the training's noise levels")


def _compute_noise_quantile(quantile: float, draft: JobDraft) -> float:
    """Return a quantile of the training's noise levels.

    `flux_shift` is left out, since it depends on the bucket and an evaluation has one list of levels for all.
    """
    level = quantile
    if draft.get("diffusion.timesteps") == "logit_normal":
        logit = draft.get("diffusion.sigmoid_scale", 1.0) * NormalDist().inv_cdf(quantile)
        level = (1 + math.tanh(logit / 2)) / 2  # The sigmoid, in a form that cannot overflow.

    shift = draft.get("diffusion.shift", 1.0)
    if shift <= 0:
        shift = 1.0
    shifted = shift * level / (1 - level + shift * level)
    return float(round(shifted, 6))


def _warn_of_many_exports(draft: JobDraft) -> None:
    interval = draft.values.get("export.every_epochs")
    if not interval:
        return
    exports = draft.get("train.epochs", 0) / interval.value
    if exports > _MANY_EXPORTS:
        draft.warn(
            f"the run writes {exports:.0f} exports, and none is deleted", interval.location, fix="save less often"
        )
