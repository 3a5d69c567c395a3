"""Import the flags of PaddleNLP's pretraining scripts, or the same arguments from a JSON file.

`trainers.py` calls `recognises` and then `read`.

`Settings` holds the trainer's flags. Its `read` returns a `JobValue` (a value with its origin) or None, `map_flag`
copies a flag to a job key, `ignore` reports a flag as having no effect, and `has` and `peek` only look. The `Draft` is
the xbackend job under construction. Its `put` keeps a key's first value unless that is a default, and `mark_unsettled`
and `mark_unsupported` record errors that stop training. "Upstream" means the original trainer.

Each `Flag` maps a flag to a job key. `UnmappedFlags` lists, by reason, the flags that are ignored or rejected.
"""

import os
import re

from xbackend.dialects import common
from xbackend.dialects.draft import Draft, JobValue, derived
from xbackend.dialects.settings import Flag, Settings, UnmappedFlags
from xbackend.dialects.values import (
    Setting,
    as_bool,
    as_count,
    as_float,
    as_int,
    as_lowercase,
    as_path,
    as_split,
    as_text,
    parse_blend,
)

#: xbackend's preset for each of PaddleNLP's built-in models.
_PRESETS = {"facebook/llama-7b": "llama-7b", "gpt2-medium-en": "gpt2-medium"}
#: Each family, with a pattern for the model names that belong to it.
_FAMILY_PATTERNS = {"llama": "llama|qwen[23]|mistral", "gpt2": "gpt"}
_GPT2_POSITIONS = 1024
_MAPPED = (
    Flag("output-dir", "output.dir", as_path),
    Flag("split", "data.split", as_split, default=[949.0, 50.0, 1.0]),
    Flag(("max-seq-length", "max-length"), "data.seq_len", as_count, default=1024),
    Flag("per-device-train-batch-size", "train.micro_batch_size", as_count, default=8),
    Flag("gradient-accumulation-steps", "train.accumulation_steps", as_count, default=1),
    Flag("seed", "train.seed", as_int, default=42),
    Flag("learning-rate", "optimizer.lr", as_float, default=5e-5),
    Flag("min-learning-rate", "schedule.min_lr", as_float, default=1e-5),
    Flag("adam-epsilon", "optimizer.eps", as_float, default=1e-8),
    Flag("weight-decay", "optimizer.weight_decay", as_float, default=0.0),
    Flag("max-grad-norm", "optimizer.clip_grad_norm", as_float, default=1.0),
    Flag("save-steps", "checkpoint.every_steps", as_count, default=500),
    Flag("save-total-limit", "checkpoint.keep", as_count),
    Flag("logging-steps", "output.log_every_steps", as_count),
    Flag("sequence-parallel", "parallel.sequence_parallel", as_bool),
    Flag("ddp-timeout", "backend.timeout_seconds", as_count),
    Flag("num-hidden-layers", "model.config.num_hidden_layers", as_count),
    Flag("hidden-size", "model.config.hidden_size", as_count),
    Flag("num-attention-heads", "model.config.num_attention_heads", as_count),
    Flag("vocab-size", "model.config.vocab_size", as_count),
    Flag("num-key-value-heads", "model.config.num_key_value_heads", as_count),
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
        "only pretraining on token files is": (
            "flash-mask",
            "zero-padding",
            "eval-with-do-generation",
            "lora*",
            "dataset-*",
        ),
    },
    neutral_values={"data-impl": "mmap", "expert-parallel-degree": ("1", "-1")},
)


def recognises(flags: Settings, program: str) -> bool:
    """Return whether the flags combine one of Paddle's own with one in the style of transformers' Trainer."""
    has_paddles_own_flag = flags.has("*-parallel-degree", "input-dir")
    return has_paddles_own_flag and flags.has("model-name-or-path", "per-device-train-batch-size")


def read(flags: Settings, draft: Draft, program: str) -> None:
    """Fill in the draft from the trainer's flags, or from the same keys in its JSON."""
    flags.map_flags(_MAPPED)
    _read_model(flags, draft, continues_by_default="finetune" in program)

    input_dir = flags.read("input-dir", as_path, key="data.path")
    if input_dir:
        draft.put("data.path", _list_token_files(draft, input_dir))

    common.read_betas(flags, draft)
    _read_length(flags)
    _read_schedule(flags, draft)
    _read_layout(flags, draft)
    _read_sharding(flags, draft)
    common.read_half_precision(flags, draft, default_reason="neither --fp16 nor --bf16 is on")

    if flags.read_switch("lora"):
        flags.map_flag("lora-rank", "lora.rank", as_count, default=8)

    precision = draft.get("train.precision")
    if precision == "fp16":
        flags.map_flag("scale-loss", "train.loss_scale", as_float, default=32768.0)
    flags.ignore(("fp16-opt-level", "scale-loss"), f"the job is plain {precision}, with fp32 masters")

    _read_recompute(flags, draft)
    if flags.read_switch("do-eval"):
        flags.map_flag("eval-steps", "eval.every_steps", as_count)
    flags.ignore(("recompute-granularity", "eval-steps", "evaluation-strategy"), "what it is for is turned off")
    flags.account_for_unread(_UNMAPPED)


def _list_token_files(draft: Draft, input_dir: JobValue) -> JobValue:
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
        return derived(blend, "the token files in --input_dir, with equal weights", input_dir)

    # A job would read a folder's subfolders too.
    if prefixes and any(file.parent != folder for file in folder.rglob("*.idx")):
        return derived(prefixes[0], "the one token file at the top of --input_dir", input_dir)
    return input_dir


def _read_model(flags: Settings, draft: Draft, *, continues_by_default: bool) -> None:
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
        flags.map_flag("intermediate-size", "model.config.intermediate_size", as_count)
    flags.ignore(("hidden-dropout-prob", "attention-probs-dropout-prob"), "upstream gives it to GPT alone")

    if not continues:
        message = "random weights start as transformers starts them, where upstream leaves Paddle's defaults"
        draft.note(message, continues.place)


def _read_family(flags: Settings, draft: Draft, source: JobValue | None) -> str | None:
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
        message = f"{source.value} is no model of a family that xbackend trains"
        draft.mark_unsettled("model.family", message, source.place)
    return None


def _read_gpt2_config(flags: Settings, draft: Draft) -> None:
    """Read the flags that apply only to GPT-2, and extend its positions to the sequence length if necessary."""
    flags.map_flag("intermediate-size", "model.config.n_inner", as_count)
    sequence_length = draft.get("data.seq_len", 0)
    if sequence_length > _GPT2_POSITIONS:
        draft.put_derived("model.config.n_positions", sequence_length, "raised to the sequence length")
    flags.map_flag("hidden-dropout-prob", "model.config.resid_pdrop", as_float)
    flags.map_flag("hidden-dropout-prob", "model.config.embd_pdrop", as_float)
    flags.map_flag("attention-probs-dropout-prob", "model.config.attn_pdrop", as_float)


def _read_length(flags: Settings) -> None:
    """Read the run's length. `--max_steps -1` leaves it to the epochs."""
    if flags.peek("max-steps") in ("", "-1"):
        flags.map_flag("num-train-epochs", "train.epochs", as_float)
    else:
        common.read_length(flags, step_names="max-steps", epoch_names="num-train-epochs", default_epochs=1)


def _read_schedule(flags: Settings, draft: Draft) -> None:
    """Read the decay, and the warm-up in updates or as a share."""
    scheduler = flags.read("lr-scheduler-type", as_lowercase, default="linear")
    if scheduler and scheduler.value not in ("linear", "cosine"):
        draft.mark_unsupported(scheduler, "upstream's pretraining has only linear and cosine")
    else:
        draft.put("schedule.kind", scheduler)

    decay_steps = flags.read("decay-steps", as_int, key="schedule.decay_steps")
    if decay_steps:
        draft.put("schedule.decay_steps", decay_steps)

    warmup_steps = flags.read("warmup-steps", as_float, key="schedule.warmup_steps")
    if warmup_steps:
        draft.put("schedule.warmup_steps", warmup_steps)
        flags.ignore("warmup-ratio", "--warmup_steps is given")
    else:
        flags.map_flag("warmup-ratio", "schedule.warmup_ratio", as_float, default=0.0)
        draft.put_default("schedule.round_warmup", False)

    # Paddle's schedules count updates from 1.
    draft.put_default("schedule.offset", 1)


def _as_degree(setting: Setting) -> int:
    """Read a parallel degree, for which Paddle writes -1 where it means 1."""
    return max(as_int(setting), 1)


def _read_layout(flags: Settings, draft: Draft) -> None:
    """Read the model-parallel degrees, and choose the engine that has them."""
    flags.map_flag("tensor-parallel-degree", "parallel.tp", _as_degree, default=1)
    flags.map_flag("pipeline-parallel-degree", "parallel.pp", _as_degree, default=1)

    # Paddle has two ways to split the sequence, and either becomes the job's context parallelism.
    if flags.peek("context-parallel-degree") in ("", "1", "-1"):
        flags.map_flag("sep-parallel-degree", "parallel.cp", _as_degree, default=1)
    else:
        flags.map_flag("context-parallel-degree", "parallel.cp", _as_degree, default=1)
    flags.ignore(("sep-parallel-degree", "context-parallel-degree"), "the other of the two splits the sequence")

    engine = "mesh" if draft.get("parallel.cp", 1) == 1 else "megatron"
    draft.put_derived("parallel.engine", engine, "Paddle's auto-parallel")

    virtual_stages = flags.read("virtual-pp-degree", _as_degree, optional=True)
    if virtual_stages and virtual_stages.value > 1:
        draft.put("parallel.virtual_stages", virtual_stages)


def _as_zero_stage(setting: Setting) -> int:
    """Read the stage in a value of `--sharding` such as `stage2 offload`. Without one, nothing is sharded."""
    stage = re.search("stage([123])", as_text(setting))
    return int(stage[1]) if stage else 0


def _read_sharding(flags: Settings, draft: Draft) -> None:
    """Read the ZeRO stage from `--sharding`."""
    if "offload" in flags.peek("sharding"):
        draft.note("the mesh engine does not offload, which changes only memory and speed")

    stage = flags.read("sharding", _as_zero_stage, default=0, key="parallel.zero")
    degree = flags.read("sharding-parallel-degree", as_int)
    if stage and degree and degree.value == 1:
        draft.note("sharding is off, since --sharding_parallel_degree is 1", stage.place)
        stage = derived(0, "a sharding degree of 1", degree)
    draft.put("parallel.zero", stage)
    flags.ignore("data-parallel-degree", "the data-parallel degree is what the others leave")


def _read_recompute(flags: Settings, draft: Draft) -> None:
    """Set `memory.recompute` under `--recompute`. Any granularity other than `full` becomes "selective"."""
    enabled = flags.read_switch("recompute")
    if not enabled:
        return
    granularity = flags.read("recompute-granularity", as_lowercase)
    extent = "selective" if granularity and granularity.value != "full" else "full"
    draft.put("memory.recompute", enabled.with_value(extent))
