"""Import the flags that CogVideo's and Open-Sora-Plan's trainers both inherit from diffusers' example scripts.

`cogvideo.py` and `opensora.py` call these functions, after any DeepSpeed config has been read into the job.
"""

import os

from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import FlagMapping, Settings
from xbackend.dialects.values import (
    as_bool,
    as_float,
    as_int,
    as_lowercase,
    as_path,
    as_positive_int,
    as_precision,
    as_text,
)

MAPPED = (
    FlagMapping("output-dir", "output.dir", as_path),
    FlagMapping("gradient-accumulation-steps", "train.accumulation_steps", as_positive_int, default=1),
    FlagMapping("mixed-precision", "train.precision", as_precision, default="fp32"),
    FlagMapping("max-grad-norm", "optimizer.clip_grad_norm", as_float, default=1.0),
    FlagMapping(("adam-epsilon", "epsilon"), "optimizer.eps", as_float, default=1e-8),
    FlagMapping(("checkpoints-total-limit", "checkpointing-limit"), "checkpoint.keep", as_positive_int),
    FlagMapping("allow-tf32", "backend.tf32", as_bool),
    FlagMapping("nccl-timeout", "backend.timeout_seconds", as_positive_int),
)
#: Maps diffusers' `--lr_scheduler` to the job's `schedule.kind`.
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
#: DeepSpeed's schedulers warm up for at least this many updates.
_DEEPSPEED_MIN_WARMUP = 2


def read_schedule(flags: Settings, draft: JobDraft, *, default: str, default_warmup: int) -> None:
    """Read `--lr_scheduler` and its warm-up. A schedule in a DeepSpeed config takes the place of diffusers'."""
    if draft.has_deepspeed_scheduler:
        _read_deepspeed_warmup(flags, draft)
        return

    scheduler = flags.read("lr-scheduler", as_lowercase, default=default, key="schedule.kind")
    if scheduler is None:
        return
    if scheduler.value == "cosine_with_restarts" and flags.peek_text("lr-num-cycles") in ("", "1"):
        scheduler = scheduler.with_value("cosine")

    if scheduler.value in _SCHEDULES:
        draft.put("schedule.kind", scheduler.with_value(_SCHEDULES[scheduler.value]))
    else:
        draft.add_unsupported_error(scheduler, "the supported schedules are constant, linear and cosine")

    if scheduler.value == "constant":
        flags.mark_no_effect("lr-warmup-steps", "diffusers' constant schedule has no warm-up")
    else:
        flags.copy_to_job("lr-warmup-steps", "schedule.warmup_steps", as_int, default=default_warmup)


def _read_deepspeed_warmup(flags: Settings, draft: JobDraft) -> None:
    """Read the warm-up of a schedule that a DeepSpeed config has given."""
    flags.mark_no_effect("lr-scheduler", "the DeepSpeed file has a schedule")

    warmup = flags.read("lr-warmup-steps", as_int, key="schedule.warmup_steps")
    if warmup is None:
        draft.put_derived("schedule.warmup_steps", _DEEPSPEED_MIN_WARMUP, "DeepSpeed's minimum warm-up")
    else:
        draft.note("upstream would lose this warm-up on its way to DeepSpeed, and take 2 updates", warmup.location)
        draft.put("schedule.warmup_steps", warmup.with_value(max(warmup.value, _DEEPSPEED_MIN_WARMUP)))

    if "train.epochs" in draft.values and draft.get("schedule.kind") == "linear":
        draft.note("the rate decays over the run. Upstream counts its length once per device, and so decays less")


def read_optimizer(flags: Settings, draft: JobDraft, *, default: str = "adamw") -> None:
    """Read `--optimizer`, `--use_8bit_adam` and `--scale_lr`."""
    optimizer = flags.read("optimizer", as_lowercase, default=default, key="optimizer.name")
    in_8bit = flags.read_switch("use-8bit-adam")
    if optimizer and optimizer.value == "adam":
        optimizer = _choose_adam_variant(draft, optimizer, in_8bit=bool(in_8bit))

    if in_8bit:
        draft.put("optimizer.name", in_8bit.with_value("adamw8bit"))
    elif optimizer:
        draft.put("optimizer.name", optimizer)

    scale_lr = flags.read_switch("scale-lr")
    if scale_lr and "optimizer.lr" in draft.values:
        _scale_rate_by_batch(draft, scale_lr)


def _choose_adam_variant(draft: JobDraft, adam: SourcedValue, *, in_8bit: bool) -> SourcedValue:
    """Return the optimizer to use for `--optimizer adam`.

    Without weight decay, or under DeepSpeed's own optimizer, AdamW is equivalent. Otherwise Adam is kept, unless the
    job needs 8-bit state, ZeRO or context parallelism, which only AdamW supports. That substitution gets a warning.
    """
    if draft.has_deepspeed_optimizer or not draft.get("optimizer.weight_decay"):
        return adam.with_value("adamw")

    zero_stage = draft.values.get("parallel.zero") or draft.fallbacks.get("parallel.zero")
    needs_adamw = in_8bit or zero_stage or draft.get("parallel.cp", 1) > 1
    if not needs_adamw:
        return adam

    message = "using AdamW, whose weight decay is decoupled, where upstream's Adam adds it to the gradient"
    draft.warn(message, adam.location, fix="--set optimizer.name=adam --set parallel.zero=0")
    return adam.with_value("adamw")


def _scale_rate_by_batch(draft: JobDraft, scale_lr: SourcedValue) -> None:
    """Multiply the learning rate by the global batch, as `--scale_lr` does."""
    rate = draft.values.pop("optimizer.lr")
    if not draft.world_size:
        draft.add_error("optimizer.lr", "--scale_lr multiplies by the devices, which are unknown", scale_lr.location)
        return

    samples_per_device = draft.get("train.micro_batch_size", 1) * draft.get("train.accumulation_steps", 1)
    global_batch = draft.world_size.value * samples_per_device
    draft.put_derived("optimizer.lr", rate.value * global_batch, "--scale_lr: times the global batch", source=rate)


def read_resume(flags: Settings, draft: JobDraft) -> None:
    """Read `--resume_from_checkpoint`. A job resumes from its own checkpoints, and from no other trainer's."""
    checkpoint = flags.read("resume-from-checkpoint", as_text, optional=True)
    if not checkpoint:
        return

    if checkpoint.value == "latest":
        draft.note(
            "the run resumes from the newest checkpoint in its output folder, like upstream", checkpoint.location
        )
    elif os.path.isdir(draft.root / checkpoint.value):
        reason = "another trainer's checkpoint cannot be read. Give its weights as model.source"
        draft.add_unsupported_error(checkpoint, reason)
    else:
        draft.note(
            f"{checkpoint.value} is not here. The run resumes from its own newest checkpoint", checkpoint.location
        )
