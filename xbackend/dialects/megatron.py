"""Megatron-LM, and MindSpeed's trainers on top of it."""

import os

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.megatron_flags import TABLE
from xbackend.dialects.megatron_models import read_language_model
from xbackend.dialects.mindspeed_mm import read_multimodal
from xbackend.dialects.paddle import blend
from xbackend.dialects.settings import Settings


def recognises(flags: Settings, program: str) -> bool:
    return flags.has(
        "micro-batch-size", "global-batch-size", "tensor-model-parallel-size", "pipeline-model-parallel-size"
    )


def read(flags: Settings, draft: Draft, program: str) -> None:
    flags.apply(TABLE.direct)
    draft.derive("parallel.engine", "megatron", "the trainer is Megatron's")
    draft.put("parallel.zero", flags.on("use-distributed-optimizer").but(int))
    half = [known.but(lambda _, name=name: name) for name in ("bf16", "fp16") if (known := flags.on(name))]  # type: ignore[misc]
    draft.put("train.precision", half[0] if half else usual("fp32"))
    if draft.get("train.precision") == "fp16":
        flags.apply(
            {
                "initial-loss-scale": ("train.loss_scale", values.number, 2.0**32),
                "loss-scale-window": ("train.loss_scale_window", values.count),
            }
        )
    common.put_betas(draft, flags, "adam-beta{}", 0.999)
    if minutes := flags.take("distributed-timeout-minutes", values.count, key=""):
        draft.put("backend.timeout_seconds", minutes.but(lambda count: 60 * count))
    if "optimizer.lr" not in draft.values and not flags.has("lr"):
        draft.unsettle("optimizer.lr", "there is no --lr, which Megatron requires for training", None)
    _schedule(flags, draft)
    _recompute(flags, draft)
    _weights(flags, draft)
    if flags.has("mm-model", "mm-data"):
        read_multimodal(flags, draft)
    else:
        read_language_model(flags, draft)
        _text_data(flags, draft)
    if flags.has("lora-r", "lora-target-modules"):
        flags.apply(
            {
                "lora-r": ("lora.rank", values.count, 16),
                "lora-alpha": ("lora.alpha", values.number, 32),
                "lora-dropout": ("lora.dropout", values.number),
            }
        )
        flags.drop(
            "lora-target-modules", "the adapter goes on every linear layer of the blocks, under the stock model's names"
        )
    per_stage, layers = flags.take("num-layers-per-virtual-pipeline-stage", values.count), flags.peek("num-layers")
    if (
        per_stage
        and layers.isdecimal()
        and int(layers[:9]) % (size := draft.get("parallel.pp", 1) * per_stage.value) == 0
    ):
        draft.derive(
            "parallel.virtual_stages", int(layers[:9]) // size, "layers / pp / layers per virtual stage", per_stage
        )
    flags.finish(TABLE)


def _updates(flags: Settings, draft: Draft, stem: str, key: str) -> Known | None:
    """From `STEM-iters`, or `STEM-samples` over the global batch."""
    if flags.has(f"{stem}-iters") or not flags.has(f"{stem}-samples"):
        return flags.take(f"{stem}-iters", values.whole, key=key)
    samples, batch = flags.take(f"{stem}-samples", values.whole, key=key), draft.get("train.global_batch_size")
    if samples is None or not batch or flags.has("rampup-batch-size"):
        draft.unsettle(key, f"--{stem}-samples gives no number of updates without one global batch size", None)
        return None
    updates = samples.value / batch if "warmup" in stem else samples.value // batch
    return derived(updates, f"--{stem}-samples / the global batch", samples)


def _schedule(flags: Settings, draft: Draft) -> None:
    draft.put("train.steps", _updates(flags, draft, "train", "train.steps"))
    kind = flags.take("lr-decay-style", values.lower, "linear", "schedule.kind")
    if kind and kind.value not in ("constant", "linear", "cosine"):
        draft.unsupported(kind, "the schedules are constant, linear and cosine")
    else:
        draft.put("schedule.kind", kind)
    draft.put("schedule.decay_steps", decay := _updates(flags, draft, "lr-decay", "schedule.decay_steps"))
    if fraction := flags.take("lr-warmup-fraction", values.number, key="schedule.warmup_ratio"):
        if decay:
            draft.derive(
                "schedule.warmup_steps", fraction.value * decay.value, "the fraction x the decay's length", fraction
            )
        else:
            draft.put("schedule.warmup_ratio", fraction)
            draft.put("schedule.round_warmup", usual(False))
    else:
        warmup = _updates(flags, draft, "lr-warmup", "schedule.warmup_steps")
        draft.put("schedule.warmup_steps", usual(0) if warmup is None else warmup)
    if (start := flags.take("lr-warmup-init", values.number, key="schedule.warmup_start")) and draft.get(
        "optimizer.lr"
    ):
        draft.derive("schedule.warmup_start", start.value / draft.get("optimizer.lr"), "--lr-warmup-init / --lr", start)


def _recompute(flags: Settings, draft: Draft) -> None:
    extent = flags.take("recompute-granularity", values.lower, key="memory.recompute")
    method, layers = flags.take("recompute-method", values.lower), flags.take("recompute-num-layers", values.whole)
    if selective := flags.on("recompute-activations"):
        extent = selective.but(lambda _: "selective")
    draft.put("memory.recompute", extent)
    if extent and extent.value == "full" and method and method.value == "block":
        draft.put("memory.recompute_layers", layers or None)
    elif extent and extent.value == "selective":
        draft.say(
            "note", "selective recompute keeps attention's result here, where Megatron's redoes attention alone", extent
        )


def _weights(flags: Settings, draft: Draft) -> None:
    if lost := [name for name in ("no-save-optim", "no-save-rng") if flags.has(name)]:
        message = f"with --{' and --'.join(lost)}, upstream's checkpoints cannot resume exactly. Here they always do"
        draft.say("warning", message, flags.on(lost[0]), "remove it, if the script is still to run upstream")
        flags.drop(" ".join(lost), "a checkpoint always holds the whole state")
        draft.fates[f"--{lost[0]}"] = "no effect: a checkpoint always holds the whole state"
    if flags.has("load") and flags.peek("load") == flags.peek("save"):
        flags.drop("load", "a run resumes from its own newest checkpoint")
    elif source := flags.take("load", values.path, key="model.source"):
        if any(os.path.isfile(draft.root / source.value / name) for name in ("config.json", "transformer/config.json")):
            draft.put("model.source", source)
        else:
            message = (
                f"{source.value} is no folder of transformers or diffusers, and Megatron's checkpoints cannot be read"
            )
            fix = "--set model.source=FOLDER with the weights in that form, or --set model.init=random"
            draft.unsettle("model.source", message, source.origin.place, fix)


def _text_data(flags: Settings, draft: Draft) -> None:
    if paths := flags.take("data-path train-data-path", values.path, key="data.path"):
        draft.put("data.path", paths.but(blend))
    flags.apply({"split": ("data.split", values.numbers), "valid-data-path": ("eval.path", values.path)})
    if flags.has("tokenizer-name-or-path") and os.path.isdir(draft.root / flags.peek("tokenizer-name-or-path")[:200]):
        flags.apply({"tokenizer-name-or-path": ("data.tokenizer", values.path)})
    rounds = flags.take("eval-iters", values.whole, 100)
    if rounds and (any(draft.get("data.split", [])[1:2]) or "eval.path" in draft.values):
        flags.apply({"eval-interval": ("eval.every_steps", values.count, 1000)})
        if batch := draft.get("train.global_batch_size"):
            draft.derive("eval.max_samples", rounds.value * batch, "--eval-iters x the global batch", rounds)
    flags.drop("eval-interval", "nothing is held out to evaluate on")
