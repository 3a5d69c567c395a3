"""DeepSpeed's JSON and accelerate's config, which several dialects take."""

from xbackend.dialects import values
from xbackend.dialects.draft import Draft, Known
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import open_side_file

PRECISIONS = {"no": "fp32", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}
PRECISIONS |= {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_DEEPSPEED = Table(
    direct={
        "train-micro-batch-size-per-gpu": ("train.micro_batch_size", values.count),
        "gradient-accumulation-steps": ("train.accumulation_steps", values.count),
        "train-batch-size": ("train.global_batch_size", values.count),
        "gradient-clipping": ("optimizer.clip_grad_norm", values.number),
        "zero-optimization.stage": ("parallel.zero", values.whole, 0),
        "optimizer.params.lr": ("optimizer.lr", values.number),
        "optimizer.params.betas": ("optimizer.betas", values.numbers),
        "optimizer.params.eps": ("optimizer.eps", values.number),
        "optimizer.params.weight-decay": ("optimizer.weight_decay", values.number),
        "scheduler.params.warmup-num-steps": ("schedule.warmup_steps", values.whole),
        "scheduler.params.total-num-steps": ("schedule.decay_steps", values.count),
        "scheduler.params.warmup-max-lr": ("optimizer.lr", values.number),
    },
    no_effect={
        "it changes only speed, memory or logging": "zero-optimization.* zero-* steps-per-print wall-clock-breakdown "
        "communication-data-type data-types.* optimizer.params.torch-adam aio.* "
        "flops-profiler.* activation-checkpointing.* memory-breakdown tensorboard.* wandb.* "
        "dump-state prescale-gradients",
        "the loss scale finds its own level": "fp16.*",
    },
    neutral={"scheduler.params.warmup-min-lr": "auto 0 0.0", "optimizer.params.adam-w-mode": "true"},
)
_ACCELERATE = Table(no_effect={"`xb train` starts its own workers, and configures its engine from the job": "*"})


def precision(value: values.Value) -> str:
    if (name := "no" if value.content is False else values.lower(value)) not in PRECISIONS:
        raise ValueError("no, fp16 or bf16")
    return PRECISIONS[name]


def _distribution(value: values.Value) -> str:
    return "no" if value.content is False else values.lower(value)  # YAML reads a bare NO as false.


def read_accelerate(config: Settings, draft: Draft, from_flags: bool = False) -> tuple[Known | None, Known | None]:
    """Returns the processes and the machines."""
    prefix = "" if from_flags else "deepspeed-config."
    kind = config.on("use-deepspeed") if from_flags else config.take("distributed-type", _distribution, "")
    if mixed := config.take("mixed-precision", precision, key="train.precision"):
        draft.fallbacks.setdefault("train.precision", mixed)
    if kind and kind.value in (True, "deepspeed"):
        draft.put("parallel.engine", kind.instead("deepspeed"))
        config.apply(
            {
                f"{prefix}zero-stage": ("parallel.zero", values.whole),
                f"{prefix}gradient-accumulation-steps": ("train.accumulation_steps", values.count),
                f"{prefix}gradient-clipping": ("optimizer.clip_grad_norm", values.number),
            }
        )
        _offload(config, draft, f"{prefix}offload-optimizer-device", f"{prefix}offload-param-device")
        read_deepspeed(config.take(f"{prefix}deepspeed-config-file", values.path, key=""), draft)
    elif kind and kind.value == "fsdp":
        draft.put("parallel.engine", kind.instead("mesh"))
        is_whole = any(word in config.peek("fsdp-config.fsdp-sharding-strategy") for word in ("GRAD_OP", "2"))
        draft.put("parallel.zero", kind.instead(2 if is_whole else 3))
    if from_flags:
        return None, None
    counts = config.take("num-processes", values.count), config.take("num-machines", values.count, 1)
    config.finish(_ACCELERATE)
    return counts


def _offload(config: Settings, draft: Draft, *names: str) -> None:
    for name, key in zip(names, ("memory.offload_optimizer", "memory.offload_parameters"), strict=True):
        if (device := config.take(name, values.lower)) and device.value != "none":
            draft.put(key, device.but(bool))


def read_deepspeed(named: Known | None, draft: Draft) -> None:
    if (config := open_side_file(draft, named, "the ZeRO stage, and any optimizer or schedule in it, are")) is None:
        return
    config.apply(_DEEPSPEED.direct)
    _offload(config, draft, *(f"zero-optimization.offload-{what}.device" for what in ("optimizer", "param")))
    for name in ("bf16", "fp16"):
        if enabled := config.on(f"{name}.enabled"):
            draft.put("train.precision", enabled.instead(name))
    if draft.get("train.precision") == "fp16" and (power := config.take("fp16.initial-scale-power", values.whole)):
        draft.fallbacks["train.loss_scale"] = power.but(lambda exponent: 2.0 ** min(exponent, 100))
    if optimizer := config.take("optimizer.type", values.lower):
        if optimizer.value not in ("adam", "adamw", "fusedadam"):
            draft.unsupported(optimizer, "only DeepSpeed's Adam and AdamW are read")
        draft.derive("optimizer.betas", [0.9, 0.999], "DeepSpeed's optimizer has torch's", optimizer)
        message = "with this optimizer, upstream would ignore the script's own choice of one, and its clipping"
        draft.say("note", message, optimizer)
    if schedule := config.take("scheduler.type", values.text):
        if schedule.value not in ("WarmupLR", "WarmupDecayLR"):
            draft.unsupported(schedule, "only WarmupLR and WarmupDecayLR are read")
        draft.put("schedule.kind", schedule.but(lambda name: "linear" if "Decay" in name else "constant"))
        draft.put("schedule.warmup_kind", config.take("scheduler.params.warmup-type", values.lower, "log"))
        draft.derive("schedule.offset", -1, "DeepSpeed's schedules start an update late", schedule)
    config.finish(_DEEPSPEED)
