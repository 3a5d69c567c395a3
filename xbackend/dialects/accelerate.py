"""accelerate's config, and the flags of its launcher that say the same."""

from xbackend.dialects import values
from xbackend.dialects.deepspeed import put_offload, read_deepspeed
from xbackend.dialects.draft import Draft, Known
from xbackend.dialects.settings import Settings, Table

_ACCELERATE = Table(no_effect={"`xb train` starts its own workers, and configures its engine from the job": "*"})


def _distribution(value: values.Value) -> str:
    return "no" if value.content is False else values.lower(value)  # YAML reads a bare NO as false.


def read_accelerate(config: Settings, draft: Draft, from_flags: bool = False) -> tuple[Known | None, Known | None]:
    """Returns the processes and the machines."""
    prefix = "" if from_flags else "deepspeed-config."
    kind = config.on("use-deepspeed") if from_flags else config.take("distributed-type", _distribution, "")
    if mixed := config.take("mixed-precision", values.precision, key="train.precision"):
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
        put_offload(config, draft, f"{prefix}offload-optimizer-device", f"{prefix}offload-param-device")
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
