"""A trainer of no dialect. Its sizes are read by their usual names, so that its script can still be checked."""

from xbackend.dialects import values
from xbackend.dialects.deepspeed import precision
from xbackend.dialects.draft import Draft
from xbackend.dialects.settings import Direct, Settings, Table

_BATCH = "train-batch-size per-device-train-batch-size batch-size"
_USUAL: Direct = {
    _BATCH: ("train.micro_batch_size", values.count),
    "gradient-accumulation-steps": ("train.accumulation_steps", values.count),
    "learning-rate lr": ("optimizer.lr", values.number),
    "mixed-precision": ("train.precision", precision),
    "max-seq-length": ("data.seq_len", values.count),
    "rank lora-rank lora-r": ("lora.rank", values.count),
    "output-dir": ("output.dir", values.path),
}


def recognises(flags: Settings, program: str) -> bool:
    return flags.has(*_BATCH.split()) and flags.has("learning-rate", "lr")


def read(flags: Settings, draft: Draft, program: str) -> None:
    draft.unsettle("model.family", f"{program} is no trainer that can be read", draft.place, "write a job file")
    read_sizes(flags, draft)


def read_sizes(flags: Settings, draft: Draft) -> None:
    flags.apply(_USUAL)
    flags.apply({"max-train-steps max-steps": ("train.steps", values.count)})
    if "train.steps" not in draft.values:
        flags.apply({"num-train-epochs epochs": ("train.epochs", values.number)})
    for name in ("bf16", "fp16"):
        if flags.peek(name).lower() in ("", "true", "1") and (known := flags.on(name)):
            draft.put("train.precision", known.instead(name))
    flags.finish(Table(no_effect={"its trainer is unknown": "*"}))
