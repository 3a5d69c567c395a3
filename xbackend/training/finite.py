"""What becomes of an update whose loss or gradients are not finite. The engine has not applied it."""

import math
from collections.abc import Callable, Sequence

import torch

from xbackend.backend import Backend
from xbackend.data.samples import Dataset
from xbackend.engines.base import Engine, StepResult
from xbackend.errors import RunError
from xbackend.job.schema import Job

_MOST_NAMED = 8


class FiniteGuard:
    """Every rank has one. All have the same loss and norm, so they skip or stop together."""

    def __init__(
        self, job: Job, engine: Engine, backend: Backend, dataset: Dataset, skipped: Callable[[int, str], None]
    ) -> None:
        self._job, self._engine, self._backend, self._dataset, self._skipped = job, engine, backend, dataset, skipped
        self._in_a_row = 0

    def check(self, step: int, first_sample: int, loss: float, result: StepResult) -> None:
        # An overflow is the loss scale's business, for as long as that can fall.
        norm_is_fine = result.loss_scale != 1 if result.grad_norm is None else math.isfinite(result.grad_norm)
        if math.isfinite(loss) and norm_is_fine:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        train, suspects = self._job.train, self._suspects(first_sample)
        blame = "The loss is not finite for" if suspects else "It had"
        samples = suspects or range(first_sample, first_sample + self._job.global_batch_size)
        finding = (
            f"update {step} is not finite (loss {loss}, gradient norm {result.grad_norm or math.nan}). "
            f"{blame} {self._named(samples)}."
        )
        if self._in_a_row <= train.skip_nonfinite:
            self._skipped(step, f"{finding} It is skipped.")
            return
        skipping = (
            f"It is number {self._in_a_row} in a row, and train.skip_nonfinite is {train.skip_nonfinite}."
            if train.skip_nonfinite
            else "train.skip_nonfinite passes over such updates."
        )
        raise RunError(
            f"{finding} No checkpoint has it. Look at those samples, or try a lower optimizer.lr or a longer "
            f"warm-up{', or bf16' * (train.precision == 'fp16')}. {skipping}"
        )

    def _suspects(self, first_sample: int) -> list[int]:
        """The positions of the samples in the micro-batches whose own loss is not finite."""
        job = self._job
        flags = torch.zeros(job.dp, job.micro_batches, device=self._backend.device)
        if losses := self._engine.layout.stages[-1].losses:
            flags[self._engine.dp_rank] = ~torch.stack(losses).flatten().isfinite()
        by_sample = self._backend.all_reduce(flags).cpu().repeat_interleave(job.train.micro_batch_size)
        return [first_sample + index for index in by_sample.nonzero().flatten().tolist()]

    def _named(self, positions: Sequence[int]) -> str:
        names = [f"{position} ({self._dataset.origin(position)})" for position in positions[:_MOST_NAMED]]
        more = f" and {len(positions) - _MOST_NAMED} more, up to {positions[-1]}" * (len(positions) > _MOST_NAMED)
        return f"sample{'s' * (len(positions) > 1)} {', '.join(names)}{more}"
