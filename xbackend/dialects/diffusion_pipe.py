"""Import diffusion-pipe's main TOML file: its model, its adapter, its intervals and its evaluation.

`trainers.py` calls `read`. The file's keys are read like flags, by dotted and hyphenated name.

`Settings` holds the trainer's flags. Its `read` returns a `JobValue` (a value with its origin) or None, `map_flag`
copies a flag to a job key, `ignore` reports a flag as having no effect, and `has` and `peek` only look. The `Draft` is
the xbackend job under construction. Its `put` keeps a key's first value unless that is a default, and `mark_unsettled`
and `mark_unsupported` record errors that stop training. "Upstream" means the original trainer.

Each `Flag` maps a flag to a job key. `UnmappedFlags` lists, by reason, the flags that are ignored or rejected.
"""

import math
from pathlib import PurePath
from statistics import NormalDist

from xbackend.dialects import common, diffusion_models
from xbackend.dialects.diffusion_pipe_dataset import put_folder_rules, read_dataset
from xbackend.dialects.diffusion_pipe_optimizer import read_optimizer, read_schedule
from xbackend.dialects.draft import Draft
from xbackend.dialects.settings import Flag, Settings, UnmappedFlags
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import as_any, as_bool, as_count, as_float, as_int, as_lowercase, as_path, as_precision

#: Each family that can be trained, with the blocks whose linear layers the trainer gives a LoRA.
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
    Flag("output-dir", "output.dir", as_path),
    Flag("micro-batch-size-per-gpu", "train.micro_batch_size", as_count, default=1),
    Flag("gradient-accumulation-steps", "train.accumulation_steps", as_count, default=1),
    Flag("pipeline-stages", "parallel.pp", as_count, default=1),
    Flag("partition-method", "parallel.partition", as_lowercase, default="parameters"),
    Flag("gradient-clipping", "optimizer.clip_grad_norm", as_float, default=1.0),
    Flag("blocks-to-swap", "memory.swap_blocks", as_int),
    Flag("save-every-n-epochs", "export.every_epochs", as_float),
    Flag("save-every-n-steps", "export.every_steps", as_count),
    Flag("save-dtype", "export.dtype", as_precision),
    Flag("checkpoint-every-n-epochs", "checkpoint.every_epochs", as_float),
    Flag("checkpoint-every-n-minutes", "checkpoint.every_minutes", as_float),
    Flag("caching-batch-size", "prepare.batch_size", as_count),
    Flag("steps-per-print", "output.log_every_steps", as_count),
    Flag("uncond-fraction", "diffusion.caption_dropout", as_float),
    Flag("model.dtype", "train.precision", as_precision),
    Flag("model.timestep-sample-method", "diffusion.timesteps", as_lowercase, default="logit_normal"),
    Flag("model.sigmoid-scale", "diffusion.sigmoid_scale", as_float),
    Flag("model.shift", "diffusion.shift", as_float),
    Flag("model.flux-shift", "diffusion.resolution_shift", as_bool),
    Flag("model.llama3-4bit", "memory.text_encoder_4bit", as_bool),
)
_UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOGGING_REASON: ("monitoring.*", "logging-steps", "x-axis-examples"),
        common.LOADING_REASON: ("map-num-proc", "model.cache-text-embeddings"),
        "a run resumes by itself, and its cache sees changes": ("resume-from-checkpoint", "regenerate-cache"),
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
#: The flags of `train.py` itself, beside its `--config`.
UNMAPPED_LAUNCH_FLAGS = UnmappedFlags(
    no_effect={
        "a run resumes by itself, and its cache sees changes": (
            "resume-from-checkpoint",
            "*regenerate-cache",
            "trust-cache",
        ),
        "`xb train` starts its own workers": ("deepspeed", "local-rank", "master-port", "i-know-what-i-am-doing"),
    },
    unsupported={"`xb prepare` encodes without training": "cache-only"},
)


def recognises_launch(flags: Settings) -> bool:
    """Return whether the flags are those of `train.py --deepspeed --config FILE.toml`."""
    return flags.has("deepspeed") and flags.peek("config").lower().endswith(".toml")


def recognises_config(config: Settings) -> bool:
    """Return whether a TOML file has diffusion-pipe's keys."""
    return config.has("model.type", "micro-batch-size-per-gpu") and config.has("dataset", "output-dir", "epochs")


def read(config: Settings, draft: Draft) -> None:
    """Fill in the draft from the TOML, and from the dataset files that it names."""
    config.map_flags(_MAPPED)
    draft.put_derived("parallel.engine", "deepspeed", "the trainer is DeepSpeed's")
    draft.put_derived("parallel.zero", 0, "upstream shards nothing")

    # With both, the run ends at whichever comes first.
    if config.has("max-steps"):
        config.map_flag("epochs", "train.max_epochs", as_float)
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
    config.account_for_unread(_UNMAPPED)


def _read_interval_in_samples(config: Settings, draft: Draft, *, name: str, key: str) -> None:
    """Convert an interval from samples to updates. It replaces the same interval in steps, as in the trainer."""
    samples = config.read(name, as_count, key=key)
    if not samples:
        return
    draft.values.pop(key, None)

    stated_name = samples.origin.cause
    global_batch = _compute_global_batch(draft)
    if global_batch is None:
        message = f"{stated_name} gives no number of updates while the global batch is unknown"
        draft.mark_unsettled(key, message, samples.place)
        return

    updates = max(samples.value // global_batch, 1)
    draft.put_derived(key, updates, f"{stated_name} / the global batch", source=samples)


def _compute_global_batch(draft: Draft) -> int | None:
    """Return the samples per update, or None if the device count is unknown or is too low for one pipeline."""
    if not draft.world_size:
        return None
    replicas: int = draft.world_size.value // draft.get("parallel.pp", 1)
    if replicas == 0:
        return None
    samples_per_replica: int = draft.get("train.micro_batch_size", 1) * draft.get("train.accumulation_steps", 1)
    return replicas * samples_per_replica


def _read_model(config: Settings, draft: Draft) -> None:
    """Read the model's family and the paths of its weights."""
    family = config.read("model.type", as_lowercase, key="model.family")
    if not family or family.value not in _LORA_TARGETS:
        message = f"model.type must be one of {', '.join(_LORA_TARGETS)}"
        draft.mark_unsettled("model.family", message, family.place if family else None)
        config.ignore("model.*", "the model cannot be trained")
        return

    draft.put("model.family", family)
    config.map_flag(("model.diffusers-path", "model.ckpt-path"), "model.source", as_path)
    config.map_flag("model.transformer-path", "model.components.transformer", as_path)
    config.map_flag("model.llama3-path", "model.components.text_encoder_4", as_path)

    paths = [config.peek(name) for name in ("model.transformer-path", "model.diffusers-path", "model.ckpt-path")]
    diffusion_models.put_preset_for_missing_weights(draft, paths, hint_source="model.type and the paths")

    if family.value == "wan":
        _read_wan_videos(config, draft)
    else:
        config.ignore("video-clip-mode", "the model takes images only")
    _read_caption_lengths(config, draft, family.value)


def _read_wan_videos(config: Settings, draft: Draft) -> None:
    """Set the keys that reproduce how diffusion-pipe cuts and encodes videos for Wan."""
    checkpoint_name = PurePath(config.peek("model.ckpt-path")).name
    fps = _SKYREELS_FPS if "skyreels" in checkpoint_name.lower() else _WAN_FPS
    draft.put_default("data.fps", fps, "the model's rate")
    draft.put_default("diffusion.posterior", "mean", "Wan's VAE draws no noise")
    config.map_flag("video-clip-mode", "data.clip_mode", as_lowercase, default="single_beginning")


def _read_caption_lengths(config: Settings, draft: Draft, family: str) -> None:
    """Set the lengths, in tokens, at which diffusion-pipe truncates captions for this family."""
    llama_length = "model.max-llama3-sequence-length"
    if family == "flux":
        draft.put_default("data.caption_tokens", _FLUX_CAPTION_TOKENS, "upstream's length, for schnell too")

    if family != "hidream":
        config.ignore(llama_length, "the model has no Llama")
    elif draft.user_sets("data.caption_tokens"):
        config.ignore(llama_length, "data.caption_tokens is set for all the text encoders")
    else:
        draft.put_default("data.caption_tokens", _HIDREAM_T5_TOKENS, "upstream's length for T5 and CLIP")
        config.map_flag(llama_length, "data.llama_tokens", as_count)


def _read_frozen_dtype(config: Settings, draft: Draft) -> None:
    """Read the type in which the transformer's frozen weights are stored."""
    dtype = config.read("model.transformer-dtype", as_lowercase)
    if not dtype or dtype.value in ("bfloat16", "float16", "float32"):
        return
    if not dtype.value.startswith("float8"):
        draft.mark_unsupported(dtype, "frozen weights are stored in float8, or in the job's precision")
        return

    draft.put("memory.frozen_dtype", dtype.with_value("float8"))
    if dtype.value == "float8_e5m2":
        draft.warn("frozen weights are stored as float8_e4m3fn, which rounds less than e5m2", dtype.place)


def _read_adapter(config: Settings, draft: Draft) -> None:
    """Read `[adapter]`, with the alpha, the targets and the export format that the trainer fixes."""
    adapter = config.read("adapter.type", as_lowercase)
    if not adapter:
        return
    if adapter.value != "lora":
        draft.mark_unsupported(adapter, "the one kind of adapter is LoRA")

    config.map_flag("adapter.rank", "lora.rank", as_count)
    config.map_flag("adapter.dropout", "lora.dropout", as_float)
    config.map_flag("adapter.init-from-existing", "lora.adapter", as_path)
    rank = draft.values.get("lora.rank")
    if rank:
        draft.put_derived("lora.alpha", rank.value, "upstream makes it the rank", source=rank)

    family = draft.get("model.family")
    draft.put_default("export.format", "diffusers" if family == "flux" else "comfyui")

    # An existing adapter brings its own targets.
    continues_adapter = config.has("adapter.init-from-existing") or draft.user_sets("lora.adapter")
    if family in _LORA_TARGETS and not continues_adapter:
        draft.put_default("lora.targets", _LORA_TARGETS[family], "every linear layer of the blocks")


def _read_training_data(config: Settings, draft: Draft) -> None:
    """Read the dataset file that the `dataset` key names."""
    draft.put_default("prepare.vae_tiling", False, "upstream never tiles")
    put_folder_rules(draft)

    name = config.read("dataset", as_path, key="data.path")
    dataset = open_side_file(draft, name, if_missing="the data and its buckets are unknown", key="data.path")
    if dataset:
        read_dataset(dataset, draft)


def _read_evaluation(config: Settings, draft: Draft) -> None:
    """Read the validation data, its intervals and its noise levels."""
    if not config.has("eval-datasets.0.config") and not draft.user_sets("eval.path", "data.split"):
        interval = config.read(("eval-every-n-epochs", "eval-every-n-steps", "eval-before-first-step"), as_any)
        if interval:
            fix = "add them, or --set eval.path=FOLDER"
            draft.warn("evaluation never runs: there are no eval_datasets", interval.place, fix=fix)
        config.ignore(("eval-every-*", "eval-before-first-step"), "there are no eval_datasets")
        return

    name = config.read("eval-datasets.0.config", as_path, key="eval.path")
    dataset = open_side_file(draft, name, if_missing="the validation data is unknown", key="eval.path")
    if dataset:
        dataset.map_flag("directory.0.path", "eval.path", as_path)
    reason = "only the first directory of the first of them is evaluated, in the training's buckets"
    config.ignore("eval-datasets.*", reason)

    config.map_flag("eval-every-n-epochs", "eval.every_epochs", as_float)
    config.map_flag("eval-every-n-steps", "eval.every_steps", as_count)
    config.map_flag("eval-before-first-step", "eval.at_start", as_bool, default=True)
    _read_interval_in_samples(config, draft, name="eval-every-n-examples", key="eval.every_steps")

    deciles = [_noise_level_at(tenths / 10, draft) for tenths in range(1, 10)]
    draft.put_default("eval.noise_levels", deciles, "the deciles of the training's noise levels")


def _noise_level_at(quantile: float, draft: Draft) -> float:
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


def _warn_of_many_exports(draft: Draft) -> None:
    interval = draft.values.get("export.every_epochs")
    if not interval:
        return
    exports = draft.get("train.epochs", 0) / interval.value
    if exports > _MANY_EXPORTS:
        draft.warn(f"the run writes {exports:.0f} exports, and none is deleted", interval.place, fix="save less often")
