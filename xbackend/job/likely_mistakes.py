"""Warn about common mistakes in a job's numbers, such as `lr = 1e4` for `1e-4`, or betas in the wrong order.

These values are legal and an experiment may need them, so they cause warnings and never errors.
"""

from collections.abc import Iterator

from xbackend.errors import suggest_negative_exponent
from xbackend.job.optimizer import ADAMW_OPTIMIZERS
from xbackend.job.schema import Job
from xbackend.job.task_spec import find_task_spec
from xbackend.spec.family import ModelSizes

#: A learning rate from this value up gets a warning under AdamW, which moves every weight by about the learning rate in
#: each update. Other optimizers, such as SGD, use `_HIGHEST_LR`.
_HIGHEST_ADAMW_LR = 0.1
_HIGHEST_LR = 10.0
_LOWEST_LR = 1e-10
_HIGHEST_WEIGHT_DECAY = 10.0
#: A batch of this many samples or more is more likely a count of tokens.
_TOKEN_LIKE_BATCH = 2**17


def likely_mistakes(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield a warning for each value that is probably not the one that was meant."""
    yield from _learning_rate_mistakes(job)
    yield from _optimizer_mistakes(job)
    yield from _warmup_mistakes(job)
    yield from _decay_mistakes(job)
    yield from _ema_mistakes(job)
    yield from _regularization_mistakes(job)
    yield from _split_mistakes(job)
    if sizes is not None and find_task_spec(job, sizes).fixed_tokens(job):
        yield from _batch_in_tokens(job)


def _learning_rate_mistakes(job: Job) -> Iterator[str]:
    """Warn about a learning rate that is far too high or far too low."""
    name = job.optimizer.name
    lr = job.optimizer.lr
    too_high = _HIGHEST_ADAMW_LR if name in ADAMW_OPTIMIZERS else _HIGHEST_LR

    if lr >= too_high:
        advice = suggest_negative_exponent(lr) or "Rates from 1e-6 to 1e-3 are usual."
        yield f"optimizer.lr = {lr:g} is far above what {name} trains with, so the run will probably diverge. {advice}"
    elif 0 < lr < _LOWEST_LR:
        yield f"optimizer.lr = {lr:g} is too small to change the weights. Rates from 1e-6 to 1e-3 are usual."


def _optimizer_mistakes(job: Job) -> Iterator[str]:
    """Warn about a huge epsilon or weight decay, and about AdamW betas that are swapped or given as `1 - beta`."""
    optimizer = job.optimizer
    if optimizer.eps is not None and optimizer.eps >= 1:
        advice = suggest_negative_exponent(optimizer.eps) or "The usual value is 1e-8."
        yield f"optimizer.eps = {optimizer.eps:g} outweighs the gradients, so the weights will hardly change. {advice}"

    if optimizer.weight_decay >= _HIGHEST_WEIGHT_DECAY:
        advice = suggest_negative_exponent(optimizer.weight_decay)
        yield f"optimizer.weight_decay = {optimizer.weight_decay:g} will shrink the weights towards zero. {advice}"

    if optimizer.name not in ADAMW_OPTIMIZERS or optimizer.betas is None:
        return
    first, second = optimizer.betas[:2]
    if 0 < second < 0.5:
        yield (
            f"optimizer.betas = {optimizer.betas} keeps almost no history of the gradients. Each beta is the share "
            f"that is kept. Did you mean [{1 - first:g}, {1 - second:g}]?"
        )
    elif first > second:
        yield f"optimizer.betas = {optimizer.betas} can make AdamW unstable. The betas usually go the other way round."


def _warmup_mistakes(job: Job) -> Iterator[str]:
    """Warn about a fraction in `warmup_steps`, and about a `warmup_ratio` that covers most of the run."""
    steps = job.schedule.warmup_steps
    if steps is not None and 0 < steps < 1:
        yield (
            f"schedule.warmup_steps = {steps:g} counts updates, so the warm-up is over after the first one. "
            f"For {100 * steps:g}% of the run, use schedule.warmup_ratio = {steps:g}."
        )

    ratio = job.schedule.warmup_ratio
    if ratio is not None and ratio > 0.5:
        yield f"schedule.warmup_ratio = {ratio:g} warms up for {ratio:.0%} of the run. For 1%, use 0.01."


def _decay_mistakes(job: Job) -> Iterator[str]:
    """Warn about decay settings without a `schedule.kind`, and about a rate that is 0 for most of the run."""
    schedule = job.schedule
    if not job.is_set("schedule.kind"):
        for key in ("min_lr", "decay_steps", "decay_epochs"):
            if getattr(schedule, key):
                yield f'schedule.{key} has no effect on a constant rate. Set schedule.kind to "cosine" or "linear".'

    steps = job.train.steps
    decays_to_zero = schedule.kind != "constant" and schedule.min_lr == 0
    if decays_to_zero and steps and schedule.decay_steps and schedule.decay_steps < steps / 2:
        yield (
            f"schedule.decay_steps = {schedule.decay_steps:,} leaves the learning rate at 0 for the last "
            f"{steps - schedule.decay_steps:,} of the {steps:,} updates. Leave it out, or set schedule.min_lr."
        )


def _ema_mistakes(job: Job) -> Iterator[str]:
    """Warn about an EMA decay that is given as `1 - decay`, and about an EMA that would start after the run ends."""
    ema = job.ema
    if ema is None:
        return
    if 0 < ema.decay < 0.5:
        yield f"ema.decay = {ema.decay:g} is the share of the average that is kept. Did you mean {1 - ema.decay:g}?"

    first_averaged_update = ema.start_step + 2
    if job.train.steps and first_averaged_update > job.train.steps:
        yield (
            f"with ema.start_step = {ema.start_step:,}, averaging begins at update {first_averaged_update:,}. "
            f"The last update is {job.train.steps:,}, so the run never averages."
        )


def _regularization_mistakes(job: Job) -> Iterator[str]:
    """Warn about a dropout that looks like a keep probability, and about a huge noise offset."""
    dropouts = {
        "diffusion.caption_dropout": job.diffusion.caption_dropout,
        "diffusion.image_dropout": job.diffusion.image_dropout,
    }
    if job.lora is not None:
        dropouts["lora.dropout"] = job.lora.dropout
    for key, chance in dropouts.items():
        # A chance of exactly 1 is how a job trains without captions on purpose.
        if 0.5 < chance < 1:
            yield f"{key} = {chance:g} is the share that is dropped, not kept. Did you mean {1 - chance:g}?"

    offset = job.diffusion.noise_offset
    if offset >= 1:
        yield f"diffusion.noise_offset = {offset:g} drowns the noise itself. Values up to 0.1 are usual."


def _split_mistakes(job: Job) -> Iterator[str]:
    """Warn about a `data.split` with one fraction, such as `[0.9]`, or whose training share is not the largest."""
    shares = job.data.split
    training = shares[0]
    if len(shares) == 1 and training < 1:
        yield (
            f"data.split = [{training:g}] has only one share, so it holds nothing out. "
            f"For validation data, use [{training:g}, {1 - training:g}]."
        )
    elif training < max(shares):
        yield (
            f"data.split trains on only {training / sum(shares):.0%} of the data. "
            "The shares are [training, validation, test]."
        )


def _batch_in_tokens(job: Job) -> Iterator[str]:
    """Warn about a global batch size that looks like a number of tokens instead of a number of samples."""
    batch = job.train.global_batch_size
    seq_len = job.data.seq_len
    if batch is not None and batch >= _TOKEN_LIKE_BATCH and batch % seq_len == 0:
        yield (
            f"train.global_batch_size = {batch:,} counts samples of {seq_len:,} tokens each. "
            f"For {batch:,} tokens per update, use {batch // seq_len}."
        )
