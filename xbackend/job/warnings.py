"""What a job can run with, but probably does not mean."""

import math
from collections.abc import Iterator

from xbackend.job.likely_mistakes import likely_mistakes
from xbackend.job.optimizer import ADAMWS, has_masters
from xbackend.job.schema import Job
from xbackend.job.task_spec import task_of
from xbackend.spec.family import ModelSizes


def job_warnings(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    yield from likely_mistakes(job, sizes)
    if sizes:
        yield from task_of(job, sizes).warnings(job, sizes)
    if job.parallel.pp > 1 and job.optimizer.name not in ADAMWS:
        yield (
            f"each pipeline stage has a {job.optimizer.name} of its own: statistics that it takes over all the weights "
            "depend on parallel.pp, and a checkpoint resumes only with the same stages"
        )
    if job.optimizer.name in ("adamw", "adamw8bit") and not has_masters(job):
        yield f"without master weights, {job.optimizer.name} loses the updates that bf16 rounds away; Kahan's do not"
    if job.optimizer.name.startswith(("prodigy", "dadapt")) and job.optimizer.lr < 0.1:
        yield f"optimizer.lr is {job.optimizer.lr:g}, but {job.optimizer.name} finds its own rate, and expects lr = 1"
    if job.optimizer.lr == 0:
        yield "optimizer.lr is 0: the weights will not change"
    elif job.schedule.kind != "constant" and job.schedule.min_lr > job.optimizer.lr:
        yield "schedule.min_lr is above optimizer.lr: the learning rate will rise. It is a rate, not a share of lr"
    warmup = job.schedule.warmup_steps or 0
    if job.train.steps and warmup >= job.train.steps:
        yield f"schedule.warmup_steps = {warmup} outlasts the {job.train.steps} updates: optimizer.lr is never reached"
    elif job.schedule.kind != "constant" and warmup >= (job.schedule.decay_steps or math.inf):
        yield "schedule.decay_steps falls within the warm-up: the learning rate will drop straight to schedule.min_lr"


def long_intervals(job: Job) -> Iterator[str]:
    outcomes = {
        "checkpoint": "it gives no checkpoint before the last",
        "eval": "evaluation never runs before the end",
        "export": "the only export is the last",
        "sample": "samples are rendered only at the end",
    }
    if job.checkpoint.every_minutes == 0:
        outcomes["checkpoint"] = "the only checkpoint is the last, so a crash loses everything"
    for name, outcome in outcomes.items():
        for unit, length in (("steps", job.train.steps), ("epochs", job.train.epochs)):
            if length and (interval := getattr(getattr(job, name), f"every_{unit}", None) or 0) > length:
                yield f"{name}.every_{unit} = {interval:,} is longer than the run's {length:,} {unit}: {outcome}"
