"""Import the length and the learning-rate schedule of a Megatron run. `megatron.py` calls `read_schedule`.

Megatron takes each duration in iterations, samples or tokens, and an xbackend job counts optimizer updates. For
example, `--train-samples 640` with a global batch of 32 becomes `train.steps = 20`.
"""

from dataclasses import dataclass

from xbackend.dialects.draft import JobDraft, SourcedValue, derived_value
from xbackend.dialects.settings import Settings
from xbackend.dialects.values import as_float, as_int, as_lowercase


@dataclass(frozen=True)
class _DurationFlags:
    """A length that `--PREFIX-iters`, `--PREFIX-samples` or `--PREFIX-tokens` gives."""

    prefix: str
    key: str
    may_be_fractional: bool = False

    def to_updates(self, amount: int, per_update: int) -> float:
        """Convert samples or tokens to updates, given how many of them one update takes."""
        if self.may_be_fractional:
            return amount / per_update
        return amount // per_update


_TRAINING = _DurationFlags("train", "train.steps")
_DECAY = _DurationFlags("lr-decay", "schedule.decay_steps")
_WARMUP = _DurationFlags("lr-warmup", "schedule.warmup_steps", may_be_fractional=True)


def read_schedule(flags: Settings, draft: JobDraft) -> None:
    """Put the run's length and its schedule into the job."""
    draft.put("train.steps", _read_updates(flags, draft, _TRAINING))

    style = flags.read("lr-decay-style", as_lowercase, default="linear", key="schedule.kind")
    if style and style.value not in ("constant", "linear", "cosine"):
        draft.add_unsupported_error(style, "the supported schedules are constant, linear and cosine")
    else:
        draft.put("schedule.kind", style)

    decay_steps = _read_updates(flags, draft, _DECAY)
    draft.put("schedule.decay_steps", decay_steps)
    _read_warmup_length(flags, draft, decay_steps)

    first_rate = flags.read("lr-warmup-init", as_float, key="schedule.warmup_start")
    peak_rate = draft.get("optimizer.lr")
    if first_rate and peak_rate:
        share = first_rate.value / peak_rate
        draft.put_derived("schedule.warmup_start", share, "--lr-warmup-init / --lr", source=first_rate)


def _read_warmup_length(flags: Settings, draft: JobDraft, decay_steps: SourcedValue | None) -> None:
    """Read the warm-up. `--lr-warmup-fraction` is a share of the decay, which by default lasts the whole run."""
    fraction = flags.read("lr-warmup-fraction", as_float, key="schedule.warmup_ratio")
    if fraction and decay_steps:
        steps = fraction.value * decay_steps.value
        draft.put_derived("schedule.warmup_steps", steps, "the fraction x the decay's length", source=fraction)
    elif fraction:
        draft.put("schedule.warmup_ratio", fraction)
        draft.put_default("schedule.round_warmup", False)
    else:
        draft.put("schedule.warmup_steps", _read_updates(flags, draft, _WARMUP))
        draft.put_default("schedule.warmup_steps", 0)


def _read_updates(flags: Settings, draft: JobDraft, duration: _DurationFlags) -> SourcedValue | None:
    """Return a duration in updates, or None if it is not given or cannot be converted.

    `--PREFIX-tokens` takes precedence over iterations and samples, except that the training length is the shorter of
    the two.
    """
    by_iters_or_samples = _read_iters_or_samples(flags, draft, duration)
    tokens = flags.read(f"{duration.prefix}-tokens", as_int, key=duration.key)
    if tokens is None:
        return by_iters_or_samples

    tokens_per_update = draft.get("train.global_batch_size", 0) * draft.get("data.seq_len", 0)
    if not tokens_per_update or flags.has("rampup-batch-size"):
        _report_unknown_batch(draft, duration, unit="tokens")
        return None

    updates = duration.to_updates(tokens.value, tokens_per_update)
    if duration is _TRAINING and by_iters_or_samples and by_iters_or_samples.value < updates:
        return by_iters_or_samples
    return derived_value(updates, f"--{duration.prefix}-tokens / the tokens of an update", tokens)


def _read_iters_or_samples(flags: Settings, draft: JobDraft, duration: _DurationFlags) -> SourcedValue | None:
    """Return a duration in updates, from its flag in iterations or else from that in samples."""
    iters_flag = f"{duration.prefix}-iters"
    samples_flag = f"{duration.prefix}-samples"
    if flags.has(iters_flag) or not flags.has(samples_flag):
        return flags.read(iters_flag, as_int, key=duration.key)

    samples = flags.read(samples_flag, as_int, key=duration.key)
    global_batch = draft.get("train.global_batch_size")
    if samples is None or not global_batch or flags.has("rampup-batch-size"):
        _report_unknown_batch(draft, duration, unit="samples")
        return None

    updates = duration.to_updates(samples.value, global_batch)
    return derived_value(updates, f"--{samples_flag} / the global batch", samples)


def _report_unknown_batch(draft: JobDraft, duration: _DurationFlags, *, unit: str) -> None:
    message = f"--{duration.prefix}-{unit} cannot be converted to updates without a constant global batch"
    draft.add_error(duration.key, message)
