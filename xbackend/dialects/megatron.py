"""Megatron-LM, and MindSpeed's trainers on top of it."""

import os
import re

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.megatron_flags import TABLE
from xbackend.dialects.megatron_models import put_lora_targets, read_language_model
from xbackend.dialects.mindspeed_mm import read_multimodal
from xbackend.dialects.settings import Settings

_FSDP_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2}
_NEWEST = "latest_checkpointed_iteration.txt"


def recognises(flags: Settings, program: str) -> bool:
    degrees = ("tensor-model-parallel-size", "pipeline-model-parallel-size")
    return flags.has("micro-batch-size", "global-batch-size", *degrees)


def read(flags: Settings, draft: Draft, program: str) -> None:
    flags.apply(TABLE.direct)
    _engine(flags, draft)
    common.put_half_precision(draft, flags, usual("fp32"))
    if flags.has("fsdp2-config-path") and not draft.is_stated("train.precision"):
        draft.values.pop("train.precision", None)
        draft.unsettle("train.precision", "the precision is in --fsdp2-config-path, which is not read", None)
    if draft.get("train.precision") == "fp16":
        flags.apply(
            {
                "loss-scale initial-loss-scale": ("train.loss_scale", values.number, 2.0**32),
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
        read_language_model(flags, draft, program)
        _text_data(flags, draft)
    if flags.has("lora-r", "lora-target-modules"):
        flags.apply(
            {
                "lora-r": ("lora.rank", values.count, 16),
                "lora-alpha": ("lora.alpha", values.number, 32),
                "lora-dropout": ("lora.dropout", values.number),
            }
        )
        put_lora_targets(flags, draft)
    per_stage, layers = flags.take("num-layers-per-virtual-pipeline-stage", values.count), flags.peek("num-layers")
    if (
        per_stage
        and layers.isdecimal()
        and int(layers[:9]) % (size := draft.get("parallel.pp", 1) * per_stage.value) == 0
    ):
        draft.derive(
            "parallel.virtual_stages", int(layers[:9]) // size, "layers / pp / layers per virtual stage", per_stage
        )
    batch = draft.values.get("train.global_batch_size")
    formula = batch.origin.place.source if batch and batch.origin.place else ""
    if re.search(r"/\W*TP\b", formula) and "PP" not in formula:
        draft.say(
            "note", "the batch's formula divides by TP but not by PP, so more stages would mean more samples", batch
        )
    flags.finish(TABLE)


def _engine(flags: Settings, draft: Draft) -> None:
    """Megatron-DeepSpeed's ZeRO 2 and 3 need another engine than Megatron's: whichever has the layout."""
    stage = flags.take("zero-stage", values.whole, key="parallel.zero") if flags.on("deepspeed") else None
    if stage is not None and not draft.is_stated("parallel.zero"):
        draft.values.pop("parallel.zero", None)
        draft.put("parallel.zero", stage)
    flags.drop("zero-stage", "DeepSpeed is off")
    if fsdp := flags.on("use-torch-fsdp2 use-megatron-fsdp use-custom-fsdp"):
        strategy = flags.take("data-parallel-sharding-strategy", values.lower, "optim_grads_params")
        draft.put("parallel.zero", fsdp.instead(_FSDP_STAGES.get(strategy.value if strategy else "", 3)))
        flags.drop("use-distributed-optimizer", "FSDP shards the optimizer's state")
    elif (sharded := flags.on("use-distributed-optimizer")) or "parallel.zero" not in draft.values:
        draft.put("parallel.zero", sharded.but(int))
    if draft.get("parallel.zero", 0) <= 1 and not draft.get("memory.offload_optimizer"):
        draft.derive("parallel.engine", "megatron", "the trainer is Megatron's")


def _updates(flags: Settings, draft: Draft, stem: str, key: str) -> Known | None:
    """From `STEM-iters`, or `STEM-samples` over the global batch, or `STEM-tokens` if those end sooner."""
    counted = _counted_updates(flags, draft, stem, key)
    if (tokens := flags.take(f"{stem}-tokens", values.whole, key=key)) is None:
        return counted
    per_update = draft.get("train.global_batch_size", 0) * draft.get("data.seq_len", 0)
    if not per_update or flags.has("rampup-batch-size"):
        draft.unsettle(key, f"--{stem}-tokens gives no number of updates without one global batch size", None)
        return None
    updates = tokens.value / per_update if "warmup" in stem else tokens.value // per_update
    if stem == "train" and counted and counted.value < updates:
        return counted
    return derived(updates, f"--{stem}-tokens / the tokens of an update", tokens)


def _counted_updates(flags: Settings, draft: Draft, stem: str, key: str) -> Known | None:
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
        extent = selective.instead("selective")
    elif whole := flags.on("checkpoint-activations"):
        extent = whole.instead("full")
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
    has_weights = flags.has("finetune") or os.path.isfile(draft.root / flags.peek("load") / _NEWEST)
    if flags.has("load") and flags.peek("load") == flags.peek("save") and not has_weights:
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
        draft.put("data.path", paths.but(values.blend))
    flags.apply({"split": ("data.split", values.shares), "valid-data-path": ("eval.path", values.path)})
    if flags.has("tokenizer-name-or-path") and os.path.isdir(draft.root / flags.peek("tokenizer-name-or-path")[:200]):
        flags.apply({"tokenizer-name-or-path": ("data.tokenizer", values.path)})
    rounds = flags.take("eval-iters", values.whole, 100)
    is_held_out = any(draft.get("data.split", [])[1:2]) or "eval.path" in draft.values
    if rounds and (is_held_out or draft.given.keys & {"data.split", "eval.path"}):
        interval = 1000 if draft.get("train.steps", 1000) >= 1000 else None
        flags.apply({"eval-interval": ("eval.every_steps", values.count, interval)})
        if batch := draft.get("train.global_batch_size"):
            draft.derive("eval.max_samples", rounds.value * batch, "--eval-iters x the global batch", rounds)
    flags.drop("eval-interval", "nothing is held out to evaluate on")
