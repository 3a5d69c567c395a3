"""Import DeepSpeed's JSON config, which a script names with `--deepspeed_config` or through accelerate.

Keys are looked up by dotted and hyphenated name, such as `zero-optimization.stage`. A value of "auto" counts as absent.
"""

from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import FlagMapping, Settings, UnmappedFlags
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import as_float, as_floats, as_int, as_lowercase, as_positive_int, as_text

_MAPPED = (
    FlagMapping("train-micro-batch-size-per-gpu", "train.micro_batch_size", as_positive_int),
    FlagMapping("gradient-accumulation-steps", "train.accumulation_steps", as_positive_int),
    FlagMapping("train-batch-size", "train.global_batch_size", as_positive_int),
    FlagMapping("gradient-clipping", "optimizer.clip_grad_norm", as_float),
    FlagMapping("zero-optimization.stage", "parallel.zero", as_int, default=0),
    FlagMapping("optimizer.params.lr", "optimizer.lr", as_float),
    FlagMapping("optimizer.params.betas", "optimizer.betas", as_floats),
    FlagMapping("optimizer.params.eps", "optimizer.eps", as_float),
    FlagMapping("optimizer.params.weight-decay", "optimizer.weight_decay", as_float),
    FlagMapping("scheduler.params.warmup-num-steps", "schedule.warmup_steps", as_int),
    FlagMapping("scheduler.params.total-num-steps", "schedule.decay_steps", as_positive_int),
    FlagMapping("scheduler.params.warmup-max-lr", "optimizer.lr", as_float),
)
_UNMAPPED = UnmappedFlags(
    no_effect={
        "it changes only speed, memory or logging": (
            "zero-optimization.*",
            "zero-*",
            "steps-per-print",
            "wall-clock-breakdown",
            "communication-data-type",
            "data-types.*",
            "optimizer.params.torch-adam",
            "aio.*",
            "flops-profiler.*",
            "activation-checkpointing.*",
            "memory-breakdown",
            "tensorboard.*",
            "wandb.*",
            "dump-state",
            "prescale-gradients",
        ),
        "the loss scale is adjusted dynamically": "fp16.*",
    },
    neutral_values={"scheduler.params.warmup-min-lr": ("auto", "0", "0.0"), "optimizer.params.adam-w-mode": "true"},
)
#: A larger power of two would overflow in fp32.
_MAX_LOSS_SCALE_POWER = 100


def read_deepspeed_config(name: SourcedValue | None, draft: JobDraft) -> None:
    """Copy the DeepSpeed config at the path `name` into `draft`. Does nothing if `name` is None.

    A file that is missing or cannot be parsed gets a warning.
    """
    config = open_side_file(draft, name, if_missing="the ZeRO stage, and any optimizer or schedule in it, are unknown")
    if config is None:
        return

    config.copy_all_to_job(_MAPPED)
    put_offload(config, draft, name="zero-optimization.offload-optimizer.device", key="memory.offload_optimizer")
    put_offload(config, draft, name="zero-optimization.offload-param.device", key="memory.offload_parameters")
    _read_precision(config, draft)
    _read_optimizer(config, draft)
    _read_schedule(config, draft)
    config.report_unread(_UNMAPPED)


def put_offload(config: Settings, draft: JobDraft, *, name: str, key: str) -> None:
    """Turn the job's `key` on if the setting `name` gives a device to offload to."""
    device = config.read(name, as_lowercase)
    if device and device.value != "none":
        draft.put(key, device.with_value(True))


def _read_precision(config: Settings, draft: JobDraft) -> None:
    """Read the precision, and for fp16 the loss scale to start at."""
    for precision in ("bf16", "fp16"):
        enabled = config.read_switch(f"{precision}.enabled")
        if enabled:
            draft.put("train.precision", enabled.with_value(precision))

    if draft.get("train.precision") == "fp16":
        power = config.read("fp16.initial-scale-power", as_int)
        if power is not None:
            loss_scale = 2.0 ** min(power.value, _MAX_LOSS_SCALE_POWER)
            draft.fallbacks["train.loss_scale"] = power.with_value(loss_scale)


def _read_optimizer(config: Settings, draft: JobDraft) -> None:
    """Read the config's optimizer, which replaces the trainer's own."""
    optimizer = config.read("optimizer.type", as_lowercase)
    if not optimizer:
        return

    draft.has_deepspeed_optimizer = True
    if optimizer.value not in ("adam", "adamw", "fusedadam"):
        draft.add_unsupported_error(optimizer, "only DeepSpeed's Adam and AdamW are read")
    draft.put_derived("optimizer.betas", [0.9, 0.999], "the default of DeepSpeed's optimizer", source=optimizer)
    message = "with this optimizer, upstream would ignore the script's own choice of one, and its clipping"
    draft.note(message, optimizer.location)


def _read_schedule(config: Settings, draft: JobDraft) -> None:
    """Read the config's scheduler, which replaces the trainer's own."""
    scheduler = config.read("scheduler.type", as_text)
    if not scheduler:
        return

    draft.has_deepspeed_scheduler = True
    if scheduler.value not in ("WarmupLR", "WarmupDecayLR"):
        draft.add_unsupported_error(scheduler, "only WarmupLR and WarmupDecayLR are read")
    kind = "linear" if "Decay" in scheduler.value else "constant"
    draft.put("schedule.kind", scheduler.with_value(kind))
    draft.put("schedule.warmup_kind", config.read("scheduler.params.warmup-type", as_lowercase, default="log"))
    draft.put_derived("schedule.offset", -1, "DeepSpeed's schedules start an update late", source=scheduler)
