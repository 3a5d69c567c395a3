"""Import the optimizer and the learning-rate schedule from diffusion-pipe's TOML, for `diffusion_pipe.py`.

The file's keys are read like flags, by dotted and hyphenated name.
"""

from dataclasses import dataclass

from xbackend.dialects.draft import JobDraft
from xbackend.dialects.settings import Settings
from xbackend.dialects.values import as_any, as_float, as_floats, as_int, as_lowercase, as_precision


@dataclass(frozen=True)
class _Defaults:
    """An optimizer class's own defaults, which apply if the config omits the key. None means no known default."""

    lr: float | None = None
    weight_decay: float | None = None


_DEFAULTS = {
    "adamw": _Defaults(lr=1e-3, weight_decay=0.01),
    "adamw8bit": _Defaults(lr=1e-3, weight_decay=0.01),
    "adamw8bit_kahan": _Defaults(lr=1e-3, weight_decay=0.01),
    "adamw_optimi": _Defaults(weight_decay=0.01),
    "stableadamw_optimi": _Defaults(weight_decay=0.01),
    "sgd": _Defaults(lr=1e-3, weight_decay=0.0),
    "adafactor": _Defaults(lr=1e-3, weight_decay=0.0),
    "ademamix": _Defaults(lr=1e-3, weight_decay=0.0),
    "adopt": _Defaults(lr=1e-3, weight_decay=0.0),
    "came": _Defaults(lr=2e-4, weight_decay=0.0),
    "dadaptadam": _Defaults(lr=1.0, weight_decay=0.0),
    "lion": _Defaults(lr=1e-4, weight_decay=0.0),
    "prodigy": _Defaults(lr=1.0, weight_decay=0.0),
    "schedulefreeadamw": _Defaults(lr=2.5e-3, weight_decay=0.0),
    "schedulefreeradam": _Defaults(lr=2.5e-3, weight_decay=0.0),
    "soap": _Defaults(lr=3e-3, weight_decay=0.01),
}
#: The job's names for the optimizers that diffusion-pipe spells differently.
_JOB_NAMES = {"adamw8bitkahan": "adamw8bit_kahan", "stableadamw": "stableadamw_optimi"}
#: The trainer's own code reads these keys of `[optimizer]`, so they are not passed to the optimizer's constructor.
_TRAINER_KEYS = ("optimizer.gradient-release", "optimizer.beta2-half-life", "optimizer.stabilize")
_COSINE_MIN_LR = 1e-6


def read_schedule(config: Settings, draft: JobDraft) -> None:
    """Read the warm-up and the decay, unless `force_constant_lr` replaces them."""
    constant_rate = config.read("force-constant-lr", as_float, key="optimizer.lr")
    if constant_rate is not None:
        draft.put("optimizer.lr", constant_rate)
        config.mark_no_effect(
            ("optimizer.lr", "lr-scheduler", "warmup-steps"), "force_constant_lr replaces the schedule"
        )
        return

    config.copy_to_job("warmup-steps", "schedule.warmup_steps", as_int, default=0)
    config.copy_to_job("lr-scheduler", "schedule.kind", as_lowercase, default="constant")
    kind = draft.get("schedule.kind")

    warmup_steps = draft.values.get("schedule.warmup_steps")
    if warmup_steps:
        draft.put_derived("schedule.warmup_start", 1 / warmup_steps.value, "1 / warmup_steps", source=warmup_steps)

    epochs = draft.values.get("train.max_epochs") or draft.values.get("train.epochs")
    if kind != "constant" and epochs and not draft.is_set_by_user("train.steps", "train.epochs"):
        reason = "upstream decays over its epochs, after the warm-up"
        draft.put_derived("schedule.decay_epochs", epochs.value, reason, source=epochs)
    if kind == "cosine":
        draft.put_default("schedule.min_lr", _COSINE_MIN_LR)


def read_optimizer(config: Settings, draft: JobDraft) -> None:
    """Read `[optimizer]`, with the defaults of the class that it names."""
    optimizer = config.read("optimizer.type", as_lowercase, key="optimizer.name")
    if optimizer is not None:
        job_name = _JOB_NAMES.get(optimizer.value, optimizer.value)
        draft.put("optimizer.name", optimizer.with_value(job_name))

    name = draft.get("optimizer.name", "")
    _read_betas_and_epsilon(config, name)
    _read_rate_and_decay(config, draft, _DEFAULTS.get(name, _Defaults()))
    _read_class_options(config)
    if name == "adafactor" and "optimizer.options.relative_step" not in draft.values:
        draft.put_default(
            "optimizer.options.relative_step", True, "Adafactor's default, which ignores the learning rate"
        )

    adapter_dtype = config.read("adapter.dtype", as_precision)
    if draft.get("train.precision") == "bf16":
        has_fp32_weights = adapter_dtype is not None and adapter_dtype.value == "fp32"
        reason = "upstream updates the weights in their own type"
        draft.put_derived("train.master_weights", has_fp32_weights, reason, source=adapter_dtype)


def _read_betas_and_epsilon(config: Settings, optimizer_name: str) -> None:
    """Read Adam's settings, whose defaults differ between optimi's classes and torch's."""
    default_betas = None
    default_epsilon = None
    if "optimi" in optimizer_name:
        default_betas = [0.9, 0.99]
        default_epsilon = 1e-6
    elif "adamw" in optimizer_name:
        default_betas = [0.9, 0.999]
        default_epsilon = 1e-8
    config.copy_to_job("optimizer.betas", "optimizer.betas", as_floats, default=default_betas)
    config.copy_to_job("optimizer.eps", "optimizer.eps", as_float, default=default_epsilon)


def _read_rate_and_decay(config: Settings, draft: JobDraft, defaults: _Defaults) -> None:
    """Set the learning rate and the weight decay. Record an error for one that has neither a value nor a default."""
    config.copy_to_job("optimizer.weight-decay", "optimizer.weight_decay", as_float, default=defaults.weight_decay)
    if not config.has("force-constant-lr"):
        config.copy_to_job("optimizer.lr", "optimizer.lr", as_float, default=defaults.lr)

    for key in ("optimizer.lr", "optimizer.weight_decay"):
        if key not in draft.values:
            draft.add_error(key, f"the config has no {key}, and its optimizer has no known default for it")


def _read_class_options(config: Settings) -> None:
    """Pass the remaining keys of `[optimizer]` on to the optimizer's class."""
    for name in config.list_unread("optimizer.*"):
        if name not in _TRAINER_KEYS:
            option = name.rpartition(".")[2].replace("-", "_")
            config.copy_to_job(name, f"optimizer.options.{option}", as_any)
