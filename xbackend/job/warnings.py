"""What a job can run with, but probably does not mean."""

import math
from collections.abc import Iterable, Iterator

from xbackend.job.diffusion_shapes import size_choices
from xbackend.job.diffusion_tables import Diffusion, DiffusionData, Prepare, SampleSettings
from xbackend.job.likely_mistakes import likely_mistakes
from xbackend.job.optimizer import ADAMWS, has_masters
from xbackend.job.schema import Job
from xbackend.spec.family import ModelSizes

_MEDIA_KEYS: dict[str, Iterable[str]] = {
    "data": DiffusionData.model_fields,
    "prepare": Prepare.model_fields,
    "diffusion": Diffusion.model_fields,
    "sample": SampleSettings.model_fields,
    "eval": ("noise_levels", "captions"),
    "memory": ("text_encoder_4bit",),
}


def job_warnings(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    yield from likely_mistakes(job, sizes)
    yield from _media_warnings(job, sizes)
    if job.parallel.pp > 1 and job.optimizer.name not in ADAMWS:
        yield (
            f"each pipeline stage has a {job.optimizer.name} of its own: statistics that it takes over all the weights "
            "depend on parallel.pp, and a checkpoint resumes only with the same stages"
        )
    if job.optimizer.name in ("adamw", "adamw8bit") and not has_masters(job):
        yield f"without master weights, {job.optimizer.name} loses the updates that bf16 rounds away; Kahan's do not"
    if sizes and not sizes.diffusion and job.data.seq_len > sizes.positions:
        yield f"data.seq_len = {job.data.seq_len} goes past the {sizes.positions} positions in the model's config"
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
    # A corpus may have a validation split of its own, so for text this is said once the data has been seen.
    lacks_validation = sizes and sizes.diffusion and not job.eval.path and not any(job.data.split[1:2])
    for key in ("every_steps", "every_epochs", "at_start"):
        if lacks_validation and getattr(job.eval, key):
            yield f"eval.{key} has no effect: data.split leaves nothing for validation, and there is no eval.path"


def _media_warnings(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    def changed(table: str, keys: Iterable[str]) -> list[str]:
        own, default = getattr(job, table), getattr(Job(), table)
        return [f"{table}.{key}" for key in keys if getattr(own, key) != getattr(default, key)]

    if sizes is None:
        return
    if (rules := sizes.diffusion) is None:
        idle = {"a language model trains on text": [k for table in _MEDIA_KEYS.items() for k in changed(*table)]}
    else:
        widest, highest = map(
            max, zip(*(size for group in size_choices(job.data, rules) for size in group), strict=True)
        )
        bounds = rules.stock_bounds
        # An export of the whole model raises them, but an adapter has no config.
        if job.lora and bounds and (widest > bounds[0] or highest > bounds[1]):
            yield (
                f"the stock pipeline refuses sizes above {bounds[0]}x{bounds[1]} for this adapter's base. "
                "`xb export --merge` writes a pipeline that renders all the job's sizes"
            )
        lacking = [key for key in Diffusion.model_fields if key not in rules.objective_keys]
        unconditioned = [] if rules.needs_image else changed("data", ["images"]) + changed("sample", ["images"])
        timing = ["every_steps", "every_epochs", "at_start"]
        idle = {
            "a diffusion model trains on images and videos": changed("data", ["seq_len", "tokenizer"]),
            "this model's objective has no such setting": changed("diffusion", lacking),
            "this model does not start from an image": unconditioned,
            "there are no sample.prompts": [] if job.sample.prompts else changed("sample", timing),
            "diffusion.shift is set": changed("diffusion", ["resolution_shift"] * bool(job.diffusion.shift)),
        }
    for reason, keys in idle.items():
        if keys:
            yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}"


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
