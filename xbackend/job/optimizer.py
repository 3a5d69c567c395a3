"""Which optimizers there are, and the layouts that each one's state allows."""

from xbackend.errors import InputError
from xbackend.job.schema import Job, Optimizer
from xbackend.messages import note

#: Each updates an element from that element's history alone, so no layout changes what it does.
ADAMWS = ("adamw", "adamw_optimi", "adamw8bit", "adamw8bit_kahan")
KAHAN = ("adamw_optimi", "adamw8bit_kahan")
#: Each trains one set of weights, and its model is an average that it keeps of them.
AVERAGING = ("schedulefreeadamw", "schedulefreeradam", "schedulefreesgd", "splus")
_BETAS, _EPS = (0.9, 0.95), 1e-8


def adamw_arguments(settings: Optimizer) -> tuple[tuple[float, float], float]:
    """Its betas and epsilon."""
    first, second = (settings.betas or _BETAS)[:2]
    return (first, second), settings.eps or _EPS


def has_masters(job: Job) -> bool:
    if job.train.precision != "bf16":
        return True
    return job.optimizer.name not in KAHAN if job.train.master_weights is None else job.train.master_weights


def reason_for_unsharded_state(job: Job) -> str | None:
    """The setting, in words, for which the optimizer must see whole tensors. None if any engine can shard it."""
    if job.optimizer.name != "adamw":
        return f'optimizer.name = "{job.optimizer.name}"'
    return None if has_masters(job) else "train.master_weights = false"


def state_kind(job: Job) -> str:
    """A run resumes only with the same."""
    return job.optimizer.name + " without master weights" * (not has_masters(job))


def settle_optimizer(job: Job) -> Job:
    """Raises InputError if the optimizer's state would have to be sharded."""
    settings, parallel = job.optimizer, job.parallel
    if job.train.master_weights is False and job.train.precision == "fp16":
        raise InputError("train.master_weights = false needs bf16: in fp16, Adam's moments underflow. Use bf16.")
    if not job.train.fp32_gradients and job.train.precision == "fp16":
        raise InputError("train.fp32_gradients = false needs bf16: in fp16, their sum overflows. Use bf16.")
    if settings.name in ADAMWS:
        if settings.betas and len(settings.betas) != 2:
            raise InputError(f"optimizer.betas has {len(settings.betas)} entries, but {settings.name} takes 2.")
        betas, eps = adamw_arguments(settings)
        job = job.with_values(optimizer={"betas": list(betas), "eps": eps})
    if (cause := reason_for_unsharded_state(job)) is None:
        if settings.options:
            raise InputError("optimizer.options is for the other optimizers: adamw has none. Leave it out.")
        return job
    if parallel.zero and "zero" not in parallel.model_fields_set:
        note(f"parallel.zero is not set: using 0, since with {cause} the optimizer's state cannot be sharded")
        job = job.with_values(parallel={"zero": 0})
    fixes = {"zero": 0, "tp": 1, "cp": 1}
    if split := {key: value for key, value in fixes.items() if getattr(job.parallel, key) != value}:
        fix = " and ".join(f"parallel.{key} = {value}" for key, value in split.items())
        raise InputError(
            f"with {cause}, the optimizer's state cannot be sharded. Use {fix}, or adamw with master weights."
        )
    return job
