"""Import the flags of PaddleNLP's pretraining scripts, or the same arguments from a JSON file."""

import os
import re

from xbackend.dialects import common
from xbackend.dialects.draft import JobDraft, SourcedValue, derived_value
from xbackend.dialects.settings import FlagMapping, Settings, UnmappedFlags
from xbackend.dialects.values import (
    Setting,
    as_bool,
    as_float,
    as_int,
    as_lowercase,
    as_path,
    as_positive_int,
    as_split,
    as_text,
    parse_blend,
)

#: xbackend's preset for each of PaddleNLP's built-in models.
_PRESETS = {"facebook/llama-7b": "llama-7b", "gpt2-medium-en": "gpt2-medium"}
#: Maps each family to a regular expression for the model names that belong to it.
_FAMILY_PATTERNS = {"llama": "llama|qwen[23]|mistral", "gpt2": "gpt"}
_GPT2_POSITIONS = 1024
_MAPPED = (
    FlagMapping("output-dir", "output.dir", as_path),
    FlagMapping("split", "data.split", as_split, default=[949.0, 50.0, 1.0]),
    FlagMapping(("max-seq-length", "max-length"), "data.seq_len", as_positive_int, default=1024),
    FlagMapping("per-device-train-batch-size", "train.micro_batch_size", as_positive_int, default=8),
    FlagMapping("gradient-accumulation-steps", "train.accumulation_steps", as_positive_int, default=1),
    FlagMapping("seed", "train.seed", as_int, default=42),
    FlagMapping("learning-rate", "optimizer.lr", as_float, default=5e-5),
    FlagMapping("min-learning-rate", "schedule.min_lr", as_float, default=1e-5),
    FlagMapping("adam-epsilon", "optimizer.eps", as_float, default=1e-8),
    FlagMapping("weight-decay", "optimizer.weight_decay", as_float, default=0.0),
    FlagMapping("max-grad-norm", "optimizer.clip_grad_norm", as_float, default=1.0),
    FlagMapping("save-steps", "checkpoint.every_steps", as_positive_int, default=500),
    FlagMapping("save-total-limit", "checkpoint.keep", as_positive_int),
    FlagMapping("logging-steps", "output.log_every_steps", as_positive_int),
    FlagMapping("sequence-parallel", "parallel.sequence_parallel", as_bool),
    FlagMapping("ddp-timeout", "backend.timeout_seconds", as_positive_int),
    FlagMapping("num-hidden-layers", "model.config.num_hidden_layers", as_positive_int),
    FlagMapping("hidden-size", "model.config.hidden_size", as_positive_int),
    FlagMapping("num-attention-heads", "model.config.num_attention_heads", as_positive_int),
    FlagMapping("vocab-size", "model.config.vocab_size", as_positive_int),
    FlagMapping("num-key-value-heads", "model.config.num_key_value_heads", as_positive_int),
)
_UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOGGING_REASON: (
            "report-to",
            "disable-tqdm",
            "logging-*",
            "skip-memory-metrics",
            "skip-profile-timer",
            "profile*",
            "save-*-flag",
            "metric-for-best-model",
        ),
        common.LOADING_REASON: ("dataloader-*", "data-cache", "skip-warmup", "share-folder", "distributed-dataloader"),
        common.KERNELS_REASON: (
            "use-flash-attention",
            "use-fused-*",
            "fuse-*",
            "use-fast-*",
            "enable-linear-fused-grad-add",
            "fused-linear*",
            "eliminate-transpose",
            "*-parallel-config",
            "pipeline-schedule-mode",
            "sharding-comm-*",
            "release-grads",
            "recompute-use-reentrant",
            "pp-recompute-interval",
            "auto-parallel-*",
        ),
        "the mesh engine is eager, and always auto-parallel": (
            "to-static",
            "enable-auto-parallel",
            "use-intermediate-api",
        ),
        "--platform chooses the device": "device",
        "token files need no tokenizer": "tokenizer-name-or-path",
        "an evaluation uses the training's micro-batch": ("per-device-eval-batch-size", "eval-accumulation-steps"),
        "a run always trains, and resumes from its own newest checkpoint": (
            "do-train",
            "do-predict",
            "resume-from-checkpoint",
            "overwrite-output-dir",
            "unified-checkpoint*",
            "save-strategy",
            "save-sharded-model",
        ),
        "gradients and masters are always fp32": "amp-*",
    },
    unsupported={
        "only pretraining on token files can be imported": (
            "flash-mask",
            "zero-padding",
            "eval-with-do-generation",
            "lora*",
            "dataset-*",
        ),
    },
    neutral_values={"data-impl": "mmap", "expert-parallel-degree": ("1", "-1")},
)


def matches_flags(flags: Settings, program: str) -> bool:
    """Return whether the flags combine one of Paddle's own with one in the style of transformers' Trainer."""
    has_paddle_flag = flags.has("*-parallel-degree", "input-dir")
    return has_paddle_flag and flags.has("model-name-or-path", "per-device-train-batch-size")


def import_job(flags: Settings, draft: JobDraft, program: str) -> None:
    """Fill in the draft from the trainer's flags, or from the same keys in its JSON."""
    flags.copy_all_to_job(_MAPPED)
    _read_model(flags, draft, continues_by_default="finetune" in program)

    input_dir = flags.read("input-dir", as_path, key="data.path")
    if input_dir:
        draft.put("data.path", _list_token_files(draft, input_dir))

    common.read_betas(flags, draft)
    _read_length(flags)
    _read_schedule(flags, draft)
    _read_layout(flags, draft)
    _read_sharding(flags, draft)
    _read_precision(flags, draft)

    if flags.read_switch("lora"):
        flags.copy_to_job("lora-rank", "lora.rank", as_positive_int, default=8)

    _read_recompute(flags, draft)
    if flags.read_switch("do-eval"):
        flags.copy_to_job("eval-steps", "eval.every_steps", as_positive_int)
    flags.mark_no_effect(
        ("recompute-granularity", "eval-steps", "evaluation-strategy"), "the feature that it configures is off"
    )
    flags.report_unread(_UNMAPPED)


def _read_precision(flags: Settings, draft: JobDraft) -> None:
    """Set `train.precision`, and for fp16 the initial loss scale."""
    common.read_half_precision(flags, draft, default_reason="neither --fp16 nor --bf16 is on")
    precision = draft.get("train.precision")
    if precision == "fp16":
        flags.copy_to_job("scale-loss", "train.loss_scale", as_float, default=32768.0)
    flags.mark_no_effect(("fp16-opt-level", "scale-loss"), f"the job is plain {precision}, with fp32 masters")


def _list_token_files(draft: JobDraft, input_dir: SourcedValue) -> SourcedValue:
    """Return the job's `data.path` for `--input_dir`.

    For a folder, PaddleNLP blends the token files at its top level with equal weights. Any other value is a path, or a
    list of weights and paths as in Megatron.
    """
    folder = draft.root / os.path.expanduser(input_dir.value)
    if not os.path.isdir(folder):
        return input_dir.with_value(parse_blend(input_dir.value))

    index_files = sorted(folder.glob("*.idx"))
    prefixes = [os.path.join(input_dir.value, file.stem) for file in index_files]
    if len(prefixes) > 1:
        blend = [{"path": prefix, "weight": 1.0} for prefix in prefixes]
        return derived_value(blend, "the token files in --input_dir, with equal weights", input_dir)

    # Given the folder, xbackend would also read the token files in its subfolders, so name the file instead.
    if prefixes and any(file.parent != folder for file in folder.rglob("*.idx")):
        return derived_value(prefixes[0], "the one token file at the top of --input_dir", input_dir)
    return input_dir


def _read_model(flags: Settings, draft: JobDraft, *, continues_by_default: bool) -> None:
    """Read the model's family, its source, and whether it starts from that source's weights."""
    source = flags.read("model-name-or-path", as_path, key="model.source")
    family = _read_family(flags, draft, source)

    continues = flags.read_switch("continue-training", default=continues_by_default)
    if source and not continues and source.value in _PRESETS:
        source = source.with_value(_PRESETS[source.value])
    draft.put("model.source", source)
    draft.put("model.init", continues.with_value("pretrained" if continues else "random"))

    if family == "gpt2":
        _read_gpt2_config(flags, draft)
    else:
        flags.copy_to_job("intermediate-size", "model.config.intermediate_size", as_positive_int)
    flags.mark_no_effect(("hidden-dropout-prob", "attention-probs-dropout-prob"), "upstream applies it only to GPT")

    if not continues:
        message = "random weights use transformers' initialization, whereas upstream uses Paddle's defaults"
        draft.note(message, continues.location)


def _read_family(flags: Settings, draft: JobDraft, source: SourcedValue | None) -> str | None:
    """Set and return `model.family`, inferred from the model's name and `--model_type`, or return None.

    An unrecognized name is an error, unless it is a folder with a `config.json`, which gives the family later.
    """
    model_type = flags.read("model-type", as_lowercase) or source
    if not model_type:
        return None

    names = [name.value for name in (source, model_type) if name]
    description = " ".join(names).lower()
    for family, pattern in _FAMILY_PATTERNS.items():
        if re.search(pattern, description):
            draft.put("model.family", model_type.with_value(family))
            return family

    if source and not os.path.isfile(draft.root / source.value / "config.json"):
        message = f"{source.value} is not in a model family that xbackend trains"
        draft.add_error("model.family", message, source.location)
    return None


def _read_gpt2_config(flags: Settings, draft: JobDraft) -> None:
    """Read the flags that apply only to GPT-2, and extend its positions to the sequence length if necessary."""
    flags.copy_to_job("intermediate-size", "model.config.n_inner", as_positive_int)
    sequence_length = draft.get("data.seq_len", 0)
    if sequence_length > _GPT2_POSITIONS:
        draft.put_derived("model.config.n_positions", sequence_length, "raised to the sequence length")
    flags.copy_to_job("hidden-dropout-prob", "model.config.resid_pdrop", as_float)
    flags.copy_to_job("hidden-dropout-prob", "model.config.embd_pdrop", as_float)
    flags.copy_to_job("attention-probs-dropout-prob", "model.config.attn_pdrop", as_float)


def _read_length(flags: Settings) -> None:
    """Read the run's length. `--max_steps -1` leaves it to the epochs."""
    if flags.peek_text("max-steps") in ("", "-1"):
        flags.copy_to_job("num-train-epochs", "train.epochs", as_float)
    else:
        common.read_length(flags, step_names="max-steps", epoch_names="num-train-epochs", default_epochs=1)


def _read_schedule(flags: Settings, draft: JobDraft) -> None:
    """Read the decay, and the warm-up in updates or as a share."""
    scheduler = flags.read("lr-scheduler-type", as_lowercase, default="linear")
    if scheduler and scheduler.value not in ("linear", "cosine"):
        draft.add_unsupported_error(scheduler, "upstream's pretraining has only linear and cosine")
    else:
        draft.put("schedule.kind", scheduler)

    decay_steps = flags.read("decay-steps", as_int, key="schedule.decay_steps")
    if decay_steps:
        draft.put("schedule.decay_steps", decay_steps)

    warmup_steps = flags.read("warmup-steps", as_float, key="schedule.warmup_steps")
    if warmup_steps:
        draft.put("schedule.warmup_steps", warmup_steps)
        flags.mark_no_effect("warmup-ratio", "--warmup_steps is given")
    else:
        flags.copy_to_job("warmup-ratio", "schedule.warmup_ratio", as_float, default=0.0)
        draft.put_default("schedule.round_warmup", False)

    # Paddle's schedules count updates from 1.
    draft.put_default("schedule.offset", 1)


def _as_degree(setting: Setting) -> int:
    """Read a parallel degree, for which Paddle writes -1 where it means 1."""
    return max(as_int(setting), 1)


def _read_layout(flags: Settings, draft: JobDraft) -> None:
    """Read the model-parallel degrees, and choose an engine that supports them."""
    flags.copy_to_job("tensor-parallel-degree", "parallel.tp", _as_degree, default=1)
    flags.copy_to_job("pipeline-parallel-degree", "parallel.pp", _as_degree, default=1)

    # Paddle has two ways to split the sequence, and either becomes the job's context parallelism.
    if flags.peek_text("context-parallel-degree") in ("", "1", "-1"):
        flags.copy_to_job("sep-parallel-degree", "parallel.cp", _as_degree, default=1)
    else:
        flags.copy_to_job("context-parallel-degree", "parallel.cp", _as_degree, default=1)
    flags.mark_no_effect(
        ("sep-parallel-degree", "context-parallel-degree"), "only one of the two degrees is used to split the sequence"
    )

    engine = "mesh" if draft.get("parallel.cp", 1) == 1 else "megatron"
    draft.put_derived("parallel.engine", engine, "Paddle's auto-parallel")

    virtual_stages = flags.read("virtual-pp-degree", _as_degree, optional=True)
    if virtual_stages and virtual_stages.value > 1:
        draft.put("parallel.virtual_stages", virtual_stages)


def _as_zero_stage(setting: Setting) -> int:
    """Read the stage in a value of `--sharding` such as `stage2 offload`. Without one, nothing is sharded."""
    stage = re.search("stage([123])", as_text(setting))
    return int(stage[1]) if stage else 0


def _read_sharding(flags: Settings, draft: JobDraft) -> None:
    """Read the ZeRO stage from `--sharding`."""
    if "offload" in flags.peek_text("sharding"):
        draft.note("the mesh engine does not offload, which changes only memory and speed")

    stage = flags.read("sharding", _as_zero_stage, default=0, key="parallel.zero")
    degree = flags.read("sharding-parallel-degree", as_int)
    if stage and degree and degree.value == 1:
        draft.note("sharding is off, since --sharding_parallel_degree is 1", stage.location)
        stage = derived_value(0, "a sharding degree of 1", degree)
    draft.put("parallel.zero", stage)
    flags.mark_no_effect(
        "data-parallel-degree", "the data-parallel degree follows from the devices and the other degrees"
    )


def _read_recompute(flags: Settings, draft: JobDraft) -> None:
    """Set `memory.recompute` under `--recompute`. Any granularity other than `full` becomes "selective"."""
    enabled = flags.read_switch("recompute")
    if not enabled:
        return
    granularity = flags.read("recompute-granularity", as_lowercase)
    recompute_mode = "selective" if granularity and granularity.value != "full" else "full"
    draft.put("memory.recompute", enabled.with_value(recompute_mode))
