"""Decides whether to skip an update whose loss or gradients are not finite, or to end the run.

The training loop calls the guard after every optimizer step. By then the engine has already discarded such an update,
so this module only counts it, finds the samples that may have caused it, and reports them.
"""

import math
from collections.abc import Callable, Sequence

import torch

from xbackend.backend import Backend
from xbackend.data.samples import Dataset
from xbackend.engines.base import Engine, StepResult
from xbackend.errors import RunError
from xbackend.job.schema import Job

_MAX_SAMPLES_NAMED = 8


class NonFiniteGuard:
    """Skips non-finite updates, up to `train.skip_nonfinite` in a row, and ends the run at the next one.

    Every rank has a guard. All ranks see the same loss and gradient norm, so they skip or stop together.
    """

    def __init__(
        self, job: Job, *, engine: Engine, backend: Backend, dataset: Dataset, on_skip: Callable[[int, str], None]
    ) -> None:
        """`on_skip` is called with the number of each update that is skipped, and a message for the user."""
        self._job = job
        self._engine = engine
        self._backend = backend
        self._dataset = dataset
        self._on_skip = on_skip
        self._nonfinite_in_a_row = 0

    def check(self, step: int, first_sample: int, loss: float, result: StepResult) -> None:
        """Check update `step`, and raise RunError if it is not finite and may not be skipped. Every rank calls this.

        `first_sample` is the position, counted over the whole run, of the update's first sample.
        """
        if math.isfinite(loss) and _gradients_are_acceptable(result):
            self._nonfinite_in_a_row = 0
            return

        self._nonfinite_in_a_row += 1
        gradient_norm = math.nan if result.grad_norm is None else result.grad_norm
        samples = self._describe_suspect_samples(first_sample)
        problem = f"update {step} is not finite (loss {loss}, gradient norm {gradient_norm}). {samples}"

        if self._nonfinite_in_a_row > self._job.train.skip_nonfinite:
            raise RunError(f"{problem} The update is not in any checkpoint. {self._format_advice()}")
        self._on_skip(step, f"{problem} The update is skipped.")

    def _describe_suspect_samples(self, first_sample: int) -> str:
        """Return a sentence that names the samples with a non-finite loss, or else all the update's samples."""
        suspects = self._find_samples_with_nonfinite_loss(first_sample)
        if suspects:
            return f"The loss is not finite for {self._format_samples(suspects)}."

        all_samples = range(first_sample, first_sample + self._job.global_batch_size)
        return f"The update had {self._format_samples(all_samples)}."

    def _find_samples_with_nonfinite_loss(self, first_sample: int) -> list[int]:
        """Return the positions of the samples in those micro-batches, on any rank, whose own loss is not finite."""
        job = self._job

        # The shape is (replicas, micro-batches). Only a pipeline's last stage has losses to fill in.
        is_nonfinite = torch.zeros(job.dp, job.micro_batches, device=self._backend.device)
        losses = self._engine.layout.stages[-1].losses
        if losses:
            is_nonfinite[self._engine.dp_rank] = ~torch.stack(losses).flatten().isfinite()
        is_nonfinite = self._backend.all_reduce(is_nonfinite).cpu()

        # The shape is (global batch size,).
        is_suspect = is_nonfinite.repeat_interleave(job.train.micro_batch_size)
        offsets = is_suspect.nonzero().flatten().tolist()
        return [first_sample + offset for offset in offsets]

    def _format_samples(self, positions: Sequence[int]) -> str:
        """Return a phrase that lists the first few samples by position and origin, and counts the rest."""
        names = []
        for position in positions[:_MAX_SAMPLES_NAMED]:
            names.append(f"{position} ({self._dataset.origin(position)})")

        noun = "samples" if len(positions) > 1 else "sample"
        phrase = f"{noun} {', '.join(names)}"
        if len(positions) > _MAX_SAMPLES_NAMED:
            phrase += f" and {len(positions) - _MAX_SAMPLES_NAMED} more, up to {positions[-1]}"
        return phrase

    def _format_advice(self) -> str:
        """Return what the user can try, once a non-finite update has ended the run."""
        train = self._job.train

        advice = "Look at those samples, or try a lower optimizer.lr or a longer warm-up"
        if train.precision == "fp16":
            advice += ", or bf16"

        if not train.skip_nonfinite:
            return f"{advice}. Set train.skip_nonfinite to skip such updates."
        return (
            f"{advice}. This update is number {self._nonfinite_in_a_row} in a row, "
            f"and train.skip_nonfinite is {train.skip_nonfinite}."
        )


def _gradients_are_acceptable(result: StepResult) -> bool:
    """Return whether the gradients are finite, or have only overflowed at a loss scale that can still be lowered.

    A `grad_norm` of None means an fp16 overflow. The engine then halves the loss scale, down to a minimum of 1.
    """
    if result.grad_norm is None:
        return result.loss_scale != 1
    return math.isfinite(result.grad_norm)
