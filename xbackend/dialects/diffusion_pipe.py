"""diffusion-pipe's TOML: its model, optimizer, schedule and evaluation."""

import math
from pathlib import PurePath
from statistics import NormalDist

from xbackend.dialects import common, values
from xbackend.dialects.diffusion_pipe_dataset import put_folder_rules, read_dataset
from xbackend.dialects.draft import Draft, usual
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import open_side_file

#: Each model that can be trained, with the blocks whose linear layers upstream gives a LoRA.
_FAMILIES = {
    "hidream": ["block.*"],
    "flux": ["transformer_blocks.*", "single_transformer_blocks.*"],
    "wan": ["blocks.*"],
}
_HIDREAM_T5_TOKENS = 128
_OPTIMIZERS = {"adamw8bitkahan": "adamw8bit_kahan", "stableadamw": "stableadamw_optimi"}
#: Upstream passes an optimizer only what the config states. These are the classes' own rates and weight decays.
_OWN_DEFAULTS: dict[str, tuple[float | None, float]] = {
    "adamw": (1e-3, 0.01),
    "adamw8bit": (1e-3, 0.01),
    "adamw8bit_kahan": (1e-3, 0.01),
    "adamw_optimi": (None, 0.01),
    "stableadamw_optimi": (None, 0.01),
    "sgd": (1e-3, 0.0),
    "adafactor": (1e-3, 0.0),
    "ademamix": (1e-3, 0.0),
    "adopt": (1e-3, 0.0),
    "came": (2e-4, 0.0),
    "dadaptadam": (1.0, 0.0),
    "lion": (1e-4, 0.0),
    "prodigy": (1.0, 0.0),
    "schedulefreeadamw": (2.5e-3, 0.0),
    "schedulefreeradam": (2.5e-3, 0.0),
    "soap": (3e-3, 0.01),
}
#: Keys of `[optimizer]` that only upstream's own code knows.
_TRAINERS_OPTIONS = ("optimizer.gradient-release", "optimizer.beta2-half-life", "optimizer.stabilize")
_TABLE = Table(
    direct={
        "output-dir": ("output.dir", values.path),
        "micro-batch-size-per-gpu": ("train.micro_batch_size", values.count, 1),
        "gradient-accumulation-steps": ("train.accumulation_steps", values.count, 1),
        "pipeline-stages": ("parallel.pp", values.count, 1),
        "partition-method": ("parallel.partition", values.lower, "parameters"),
        "gradient-clipping": ("optimizer.clip_grad_norm", values.number, 1.0),
        "blocks-to-swap": ("memory.swap_blocks", values.whole),
        "save-every-n-epochs": ("export.every_epochs", values.number),
        "save-every-n-steps": ("export.every_steps", values.count),
        "save-dtype": ("export.dtype", values.precision),
        "checkpoint-every-n-epochs": ("checkpoint.every_epochs", values.number),
        "checkpoint-every-n-minutes": ("checkpoint.every_minutes", values.number),
        "caching-batch-size": ("prepare.batch_size", values.count),
        "steps-per-print": ("output.log_every_steps", values.count),
        "uncond-fraction": ("diffusion.caption_dropout", values.number),
        "model.dtype": ("train.precision", values.precision),
        "model.timestep-sample-method": ("diffusion.timesteps", values.lower, "logit_normal"),
        "model.sigmoid-scale": ("diffusion.sigmoid_scale", values.number),
        "model.shift": ("diffusion.shift", values.number),
        "model.flux-shift": ("diffusion.resolution_shift", values.switch),
        "model.llama3-4bit": ("memory.text_encoder_4bit", values.switch),
    },
    no_effect={
        common.LOGGING: "monitoring.* logging-steps x-axis-examples",
        common.LOADING: "map-num-proc model.cache-text-embeddings",
        "a run resumes by itself, and its cache sees changes": "resume-from-checkpoint regenerate-cache",
        common.KERNELS: "compile reentrant-activation-checkpointing",
        "an evaluation uses the training's batch and blocks": "eval-*batch* eval-gradient-* "
        "disable-block-swap-for-eval",
    },
    unsupported={
        "a job has one micro-batch size": "image-micro-batch-size-per-gpu",
        "an update is made once, from the gradients of the whole batch": "optimizer.gradient-release",
        "the 8-bit AdamW does not clip its updates": "optimizer.stabilize",
        "the betas are given as numbers": "optimizer.beta2-half-life",
        "all noise levels are trained": "model.min-t model.max-t",
        "the loss is the mean squared error": "huber-delta pseudo-huber-c smooth-l1-beta",
        "FLUX.1-dev is trained at a guidance of 1": "model.guidance model.bypass-guidance-embedding",
        "a text encoder has the job's precision": "model.text-encoder-fp8",
        "each entry must be a table with a config": "eval-datasets",
    },
    neutral={"model.guidance": "1.0 1", "model.max-t": "1.0 1"},
)


def recognises(keys: Settings) -> bool:
    return keys.has("model.type", "micro-batch-size-per-gpu") and keys.has("dataset", "output-dir", "epochs")


def read(keys: Settings, draft: Draft) -> None:
    keys.apply(_TABLE.direct)
    draft.derive("parallel.engine", "deepspeed", "the trainer is DeepSpeed's")
    draft.derive("parallel.zero", 0, "upstream shards nothing")
    if keys.has("max-steps"):
        keys.apply({"epochs": ("train.max_epochs", values.number)})
    common.put_length(draft, keys, "max-steps", "epochs", 1)
    if (recompute := keys.take("activation-checkpointing", values.as_it_is, False)) is not None:
        common.put_recompute(draft, recompute)
    _put_every_n_examples(keys, draft, "save-every-n-examples", "export.every_steps")
    _schedule(keys, draft)
    _model(keys, draft)
    _adapter(keys, draft)
    _optimizer(keys, draft)
    draft.put("prepare.vae_tiling", usual(False, "upstream never tiles"))
    put_folder_rules(draft)
    if dataset := open_side_file(
        draft, keys.take("dataset", values.path, key="data.path"), "the data and its buckets are", "data.path"
    ):
        read_dataset(dataset, draft)
    _evaluation(keys, draft)
    if (exports := draft.get("train.epochs", 0) / (draft.get("export.every_epochs") or math.inf)) > 100:
        draft.say(
            "warning",
            f"the run writes {exports:.0f} exports, and none is deleted",
            draft.values["export.every_epochs"],
            "save less often",
        )
    keys.finish(_TABLE)


def _schedule(keys: Settings, draft: Draft) -> None:
    forced = keys.take("force-constant-lr", values.number, key="optimizer.lr")
    if forced is not None:
        draft.put("optimizer.lr", forced)
        keys.drop("optimizer.lr lr-scheduler warmup-steps", "force_constant_lr replaces the schedule")
        return
    keys.apply(
        {
            "warmup-steps": ("schedule.warmup_steps", values.whole, 0),
            "lr-scheduler": ("schedule.kind", values.lower, "constant"),
        }
    )
    if warmup := draft.values.get("schedule.warmup_steps"):
        draft.derive("schedule.warmup_start", 1 / warmup.value, "1 / warmup_steps", warmup)
    epochs = draft.values.get("train.max_epochs") or draft.values.get("train.epochs")
    sets_length = draft.given.keys & {"train.steps", "train.epochs"}
    if draft.get("schedule.kind") != "constant" and epochs and not sets_length:
        draft.derive(
            "schedule.decay_epochs", epochs.value, "upstream decays over its epochs, after the warm-up", epochs
        )
    if draft.get("schedule.kind") == "cosine":
        draft.put("schedule.min_lr", usual(1e-6))


def _model(keys: Settings, draft: Draft) -> None:
    kind = keys.take("model.type", values.lower, key="model.family")
    if kind and kind.value in _FAMILIES:
        draft.put("model.family", kind)
        keys.apply(
            {
                "model.diffusers-path model.ckpt-path": ("model.source", values.path),
                "model.transformer-path": ("model.components.transformer", values.path),
                "model.llama3-path": ("model.components.text_encoder_4", values.path),
            }
        )
        names = [keys.peek(f"model.{name}-path") for name in ("transformer", "diffusers", "ckpt")]
        common.stand_in(draft, names, "model.type and the paths")
        _family_rules(keys, draft, kind.value)
    else:
        draft.unsettle(
            "model.family", f"model.type must be one of {', '.join(_FAMILIES)}", kind.origin.place if kind else None
        )
        keys.drop("model.*", "the model cannot be trained")
    stored = keys.take("model.transformer-dtype", values.lower)
    if stored and stored.value.startswith("float8"):
        draft.put("memory.frozen_dtype", stored.instead("float8"))
        if stored.value == "float8_e5m2":
            draft.say("warning", "frozen weights are stored as float8_e4m3fn, which rounds less than e5m2", stored)
    elif stored and stored.value not in ("bfloat16", "float16", "float32"):
        draft.unsupported(stored, "frozen weights are stored in float8, or in the job's precision")


def _family_rules(keys: Settings, draft: Draft, family: str) -> None:
    """What upstream's code for the model fixes."""
    if family == "wan":
        is_skyreels = "skyreels" in PurePath(keys.peek("model.ckpt-path")).name.lower()
        draft.put("data.fps", usual(24 if is_skyreels else 16, "the model's rate"))
        draft.put("diffusion.posterior", usual("mean", "Wan's VAE draws no noise"))
        keys.apply({"video-clip-mode": ("data.clip_mode", values.lower, "single_beginning")})
    else:
        keys.drop("video-clip-mode", "the model takes images only")
    if family == "flux":
        draft.put("data.caption_tokens", usual(512, "upstream's length, for schnell too"))
    if family == "hidream" and "data.caption_tokens" in draft.given.keys:
        keys.drop("model.max-llama3-sequence-length", "data.caption_tokens is set for all the text encoders")
    elif family == "hidream":
        draft.put("data.caption_tokens", usual(_HIDREAM_T5_TOKENS, "upstream's length for T5 and CLIP"))
        keys.apply({"model.max-llama3-sequence-length": ("data.llama_tokens", values.count)})
    keys.drop("model.max-llama3-sequence-length", "the model has no Llama")


def _adapter(keys: Settings, draft: Draft) -> None:
    adapter = keys.take("adapter.type", values.lower)
    if not adapter:
        return
    family = draft.get("model.family")
    if adapter.value != "lora":
        draft.unsupported(adapter, "the one kind of adapter is LoRA")
    keys.apply(
        {
            "adapter.rank": ("lora.rank", values.count),
            "adapter.dropout": ("lora.dropout", values.number),
            "adapter.init-from-existing": ("lora.adapter", values.path),
        }
    )
    draft.derive("lora.alpha", draft.get("lora.rank"), "upstream makes it the rank", draft.values.get("lora.rank"))
    draft.put("export.format", usual("diffusers" if family == "flux" else "comfyui"))
    brings_targets = keys.has("adapter.init-from-existing") or "lora.adapter" in draft.given.keys
    if family in _FAMILIES and not brings_targets:
        draft.put("lora.targets", usual(_FAMILIES[family], "every linear layer of the blocks"))


def _optimizer(keys: Settings, draft: Draft) -> None:
    name = keys.take("optimizer.type", values.lower, key="optimizer.name")
    draft.put("optimizer.name", name and name.but(lambda text: _OPTIMIZERS.get(text, text)))
    is_optimi, is_adamw = (word in draft.get("optimizer.name", "") for word in ("optimi", "adamw"))
    betas, eps = ([0.9, 0.99], 1e-6) if is_optimi else ([0.9, 0.999], 1e-8) if is_adamw else (None, None)
    rate, decay = _OWN_DEFAULTS.get(draft.get("optimizer.name"), (None, None))
    keys.apply(
        {
            "optimizer.betas": ("optimizer.betas", values.numbers, betas),
            "optimizer.eps": ("optimizer.eps", values.number, eps),
            "optimizer.weight-decay": ("optimizer.weight_decay", values.number, decay),
        }
    )
    if not keys.has("force-constant-lr"):
        keys.apply({"optimizer.lr": ("optimizer.lr", values.number, rate)})
    for key in ("optimizer.lr", "optimizer.weight_decay"):
        if key not in draft.values:
            draft.unsettle(key, f"the config has no {key}, and its optimizer has no known default for it", None)
    for key in keys.left("optimizer.*"):
        if key not in _TRAINERS_OPTIONS:
            keys.apply({key: (f"optimizer.options.{key.rpartition('.')[2].replace('-', '_')}", values.as_it_is)})
    if draft.get("optimizer.name") == "adafactor" and "optimizer.options.relative_step" not in draft.values:
        draft.put("optimizer.options.relative_step", usual(True, "the class's own, under which it ignores the rate"))
    trained_in = keys.take("adapter.dtype", values.precision)
    if draft.get("train.precision") == "bf16":
        is_fp32 = trained_in is not None and trained_in.value == "fp32"
        draft.derive("train.master_weights", is_fp32, "upstream updates the weights in their own type", trained_in)


def _put_every_n_examples(keys: Settings, draft: Draft, name: str, key: str) -> None:
    """Upstream divides by the global batch, and the result replaces the same interval in steps."""
    examples = keys.take(name, values.count, key=key)
    if not examples:
        return
    draft.values.pop(key, None)
    replicas = draft.world.value // draft.get("parallel.pp", 1) if draft.world else 0
    batch = replicas * draft.get("train.micro_batch_size", 1) * draft.get("train.accumulation_steps", 1)
    if batch:
        draft.derive(key, max(examples.value // batch, 1), f"{examples.origin.cause} / the global batch", examples)
    else:
        message = f"{examples.origin.cause} gives no number of updates while the global batch is unknown"
        draft.unsettle(key, message, examples.origin.place)


def _evaluation(keys: Settings, draft: Draft) -> None:
    if not keys.has("eval-datasets.0.config") and not draft.given.keys & {"eval.path", "data.split"}:
        if asked := keys.take("eval-every-n-epochs eval-every-n-steps eval-before-first-step", values.as_it_is):
            draft.say(
                "warning",
                "evaluation never runs: there are no eval_datasets",
                asked,
                "add them, or --set eval.path=FOLDER",
            )
        keys.drop("eval-every-* eval-before-first-step", "there are no eval_datasets")
        return
    named = keys.take("eval-datasets.0.config", values.path, key="eval.path")
    if dataset := open_side_file(draft, named, "the validation data is", "eval.path"):
        dataset.apply({"directory.0.path": ("eval.path", values.path)})
    keys.drop(
        "eval-datasets.*", "only the first directory of the first of them is evaluated, in the training's buckets"
    )
    keys.apply(
        {
            "eval-every-n-epochs": ("eval.every_epochs", values.number),
            "eval-every-n-steps": ("eval.every_steps", values.count),
            "eval-before-first-step": ("eval.at_start", values.switch, True),
        }
    )
    _put_every_n_examples(keys, draft, "eval-every-n-examples", "eval.every_steps")
    levels = [_level_at(tenths / 10, draft) for tenths in range(1, 10)]
    draft.put("eval.noise_levels", usual(levels, "the deciles of the training's noise levels"))


def _level_at(quantile: float, draft: Draft) -> float:
    """An evaluation has one list of levels for all buckets, so `flux_shift` cannot enter it."""
    level = quantile
    if draft.get("diffusion.timesteps") == "logit_normal":
        logit = draft.get("diffusion.sigmoid_scale", 1.0) * NormalDist().inv_cdf(quantile)
        level = (1 + math.tanh(logit / 2)) / 2
    shift = max(draft.get("diffusion.shift", 0.0), 0.0) or 1.0
    return float(round(shift * level / (1 - level + shift * level), 6))
