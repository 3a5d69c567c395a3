"""Validate a job's optimizer against its precision and parallel layout, and fill in the optimizer's defaults.

Only plain `adamw` with fp32 master weights can have its state sharded. Any other choice needs `zero = 0`, `tp = 1`,
`cp = 1` and `ep = 1`.
"""

from typing import NamedTuple

from xbackend.errors import InputError
from xbackend.job.schema import Job, Optimizer
from xbackend.messages import note

#: The AdamW variants. They update each element independently, so the parallel layout does not change their results.
ADAMW_OPTIMIZERS = ("adamw", "adamw_optimi", "adamw8bit", "adamw8bit_kahan")
#: These optimizers compensate for bf16 rounding with Kahan summation, and so need no master weights.
KAHAN_OPTIMIZERS = ("adamw_optimi", "adamw8bit_kahan")
#: These optimizers keep an average of the weights that they train, and that average is the resulting model.
AVERAGING_OPTIMIZERS = ("schedulefreeadamw", "schedulefreeradam", "schedulefreesgd", "splus")

_DEFAULT_BETAS = (0.9, 0.95)
_DEFAULT_EPS = 1e-8
#: The values of `[parallel]` under which every rank has unsharded tensors.
_UNSHARDED_LAYOUT = {"zero": 0, "tp": 1, "cp": 1, "ep": 1}


class AdamWArguments(NamedTuple):
    betas: tuple[float, float]
    eps: float


def adamw_arguments(settings: Optimizer) -> AdamWArguments:
    """Return AdamW's betas and epsilon, with the defaults for those that the job leaves out."""
    betas = settings.betas or _DEFAULT_BETAS
    return AdamWArguments(betas=(betas[0], betas[1]), eps=settings.eps or _DEFAULT_EPS)


def has_master_weights(job: Job) -> bool:
    """Return whether the optimizer updates fp32 weights: either the model's own, or master copies."""
    if job.train.precision != "bf16":
        return True
    if job.train.master_weights is not None:
        return job.train.master_weights
    return job.optimizer.name not in KAHAN_OPTIMIZERS


def reason_for_unsharded_state(job: Job) -> str | None:
    """Return the setting that prevents sharding the optimizer's state, as text for a message, or None if none does."""
    if job.optimizer.name != "adamw":
        return f'optimizer.name = "{job.optimizer.name}"'
    if not has_master_weights(job):
        return "train.master_weights = false"
    return None


def state_kind(job: Job) -> str:
    """Name the kind of the optimizer's state. A checkpoint records it, and resumes only with the same kind."""
    if has_master_weights(job):
        return job.optimizer.name
    return f"{job.optimizer.name} without master weights"


def resolve_optimizer(job: Job) -> Job:
    """Return the job with AdamW's defaults filled in, and with ZeRO off if the optimizer needs that.

    Raises InputError if the optimizer cannot work in the job's precision or layout.
    """
    _require_supported_precision(job)
    if job.optimizer.name in ADAMW_OPTIMIZERS:
        job = _with_adamw_defaults(job)

    reason = reason_for_unsharded_state(job)
    if reason is not None:
        return _with_unsharded_state(job, reason)
    if job.optimizer.options:
        raise InputError("optimizer.options is set, but adamw takes no further options. Leave it out.")
    return job


def _require_supported_precision(job: Job) -> None:
    """Raise InputError if an fp16 job turns off master weights or fp32 gradients."""
    if job.train.precision != "fp16":
        return
    if job.train.master_weights is False:
        raise InputError("train.master_weights = false needs bf16: in fp16, Adam's moments underflow. Use bf16.")
    if not job.train.fp32_gradients:
        raise InputError("train.fp32_gradients = false needs bf16: in fp16, their sum overflows. Use bf16.")


def _with_adamw_defaults(job: Job) -> Job:
    settings = job.optimizer
    if settings.betas and len(settings.betas) != 2:
        raise InputError(f"optimizer.betas has {len(settings.betas)} entries, but {settings.name} takes 2.")
    arguments = adamw_arguments(settings)
    return job.with_values(optimizer={"betas": list(arguments.betas), "eps": arguments.eps})


def _with_unsharded_state(job: Job, reason: str) -> Job:
    """Set `parallel.zero` to 0 if the job leaves it at its default. Raises InputError if the job asks for sharding."""
    if job.parallel.zero and not job.is_set("parallel.zero"):
        note(f"parallel.zero is not set: using 0, since with {reason} the optimizer's state cannot be sharded")
        job = job.with_values(parallel={"zero": 0})

    changes = []
    for key, value in _UNSHARDED_LAYOUT.items():
        if getattr(job.parallel, key) != value:
            changes.append(f"parallel.{key} = {value}")
    if changes:
        raise InputError(
            f"with {reason}, the optimizer's state cannot be sharded. "
            f"Use {' and '.join(changes)}, or adamw with master weights."
        )
    return job
