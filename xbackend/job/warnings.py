"""Warn about combinations of settings that are valid but probably unintended."""

from collections.abc import Iterator

from xbackend.job.expert_problems import find_expert_warnings
from xbackend.job.likely_mistakes import likely_mistakes
from xbackend.job.optimizer import ADAMW_OPTIMIZERS, KAHAN_OPTIMIZERS, has_master_weights
from xbackend.job.schema import Job
from xbackend.job.task_spec import find_task_spec
from xbackend.spec.family import ModelSizes

#: Optimizers whose names have these prefixes estimate their own learning rate, and only multiply it by `optimizer.lr`.
_SELF_TUNING_OPTIMIZERS = ("prodigy", "dadapt")
_LOWEST_SELF_TUNING_LR = 0.1


def job_warnings(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield a warning for each setting that is probably unintended. `sizes` is None for an unknown model."""
    yield from likely_mistakes(job, sizes)
    if job.inferred_task.warning:
        yield job.inferred_task.warning
    if sizes:
        yield from find_task_spec(job, sizes).warnings(job, sizes)
        yield from find_expert_warnings(job, sizes)
    yield from _optimizer_warnings(job)
    yield from _schedule_warnings(job)


def _optimizer_warnings(job: Job) -> Iterator[str]:
    """Warn about an optimizer that does not suit the job's pipeline, precision or learning rate."""
    name = job.optimizer.name
    if job.parallel.pp > 1 and name not in ADAMW_OPTIMIZERS:
        yield (
            f"each pipeline stage runs its own {name} optimizer, so any statistics that it computes across weights "
            "depend on parallel.pp, and a checkpoint resumes only with the same stages"
        )
    if name in ADAMW_OPTIMIZERS and name not in KAHAN_OPTIMIZERS and not has_master_weights(job):
        yield (
            f"without master weights, {name} loses updates that are smaller than bf16's rounding. "
            f"Use {' or '.join(KAHAN_OPTIMIZERS)}, which compensate for that with Kahan summation"
        )
    if name.startswith(_SELF_TUNING_OPTIMIZERS) and job.optimizer.lr < _LOWEST_SELF_TUNING_LR:
        yield f"optimizer.lr is {job.optimizer.lr:g}, but {name} finds its own rate, and expects lr = 1"


def _schedule_warnings(job: Job) -> Iterator[str]:
    """Warn about a schedule whose learning rate is 0, rises instead of decaying, or never finishes its warm-up."""
    schedule = job.schedule
    decays = schedule.kind != "constant"
    if job.optimizer.lr == 0:
        yield "optimizer.lr is 0: the weights will not change"
    elif decays and schedule.min_lr > job.optimizer.lr:
        yield "schedule.min_lr is above optimizer.lr: the learning rate will rise. It is a rate, not a share of lr"

    warmup = schedule.warmup_steps or 0
    if job.train.steps and warmup >= job.train.steps:
        yield f"schedule.warmup_steps = {warmup} outlasts the {job.train.steps} updates: optimizer.lr is never reached"
    elif decays and schedule.decay_steps and warmup >= schedule.decay_steps:
        yield "schedule.decay_steps falls within the warm-up: the learning rate will drop straight to schedule.min_lr"


def find_long_intervals(job: Job) -> Iterator[str]:
    """Yield a warning for each `every_steps` or `every_epochs` that is longer than the whole run.

    A job states its length in steps or in epochs, and only the interval in that unit can be compared with it. If the
    table has an interval in the other unit too, that one may still fire, so the warning predicts no consequence.
    """
    consequences = {
        "checkpoint": "it gives no checkpoint before the last",
        "eval": "evaluation never runs before the end",
        "export": "the only export is the last",
        "sample": "samples are rendered only at the end",
    }
    if job.checkpoint.every_minutes == 0:
        consequences["checkpoint"] = "the only checkpoint is the last, so a crash loses everything"
    run_length_by_unit = {"steps": job.train.steps, "epochs": job.train.epochs}

    for name, consequence in consequences.items():
        table = getattr(job, name)
        if table is None:
            continue
        has_both_intervals = table.every_steps and table.every_epochs
        for unit, length in run_length_by_unit.items():
            interval = getattr(table, f"every_{unit}")
            if interval and length and interval > length:
                effect = "it has no effect" if has_both_intervals else consequence
                yield f"{name}.every_{unit} = {interval:,} is longer than the run's {length:,} {unit}: {effect}"
