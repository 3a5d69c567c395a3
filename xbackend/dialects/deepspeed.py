"""DeepSpeed's JSON, which several dialects take."""

from xbackend.dialects import values
from xbackend.dialects.draft import Draft, Known
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import open_side_file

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


def put_offload(config: Settings, draft: Draft, *names: str) -> None:
    for name, key in zip(names, ("memory.offload_optimizer", "memory.offload_parameters"), strict=True):
        if (device := config.take(name, values.lower)) and device.value != "none":
            draft.put(key, device.but(bool))


def read_deepspeed(named: Known | None, draft: Draft) -> None:
    if (config := open_side_file(draft, named, "the ZeRO stage, and any optimizer or schedule in it, are")) is None:
        return
    config.apply(_DEEPSPEED.direct)
    put_offload(config, draft, *(f"zero-optimization.offload-{what}.device" for what in ("optimizer", "param")))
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
