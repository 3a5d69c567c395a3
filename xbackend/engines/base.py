"""The Engine interface, and the arithmetic of an update, which is the same under every engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.layout import Held, RankLayout
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.stage import Work, packed_size
from xbackend.family import Batch, Family
from xbackend.job.schema import Job
from xbackend.pieces import Kind, Piece

#: torch's fp32 norm on CPU loses digits over a longer vector, by an amount that would depend on the layout.
_NORM_CHUNK = 1 << 18


@dataclass(frozen=True)
class MicroBatch:
    #: On the host, and over the whole sequence.
    batch: Batch
    loss_weight: float
    #: Where its dropout comes from.
    seed: int


@dataclass(frozen=True)
class StepResult:
    #: Before clipping. None when the gradients overflowed their loss scale, and the update was skipped.
    grad_norm: float | None
    loss_scale: float | None = None


@dataclass(frozen=True)
class Share:
    """A data-parallel rank's part of a held tensor: its flattened elements from `start` on."""

    flat: Tensor
    #: None where every data-parallel rank has the whole tensor.
    start: int | None = None


class Engine(ABC):
    """A family laid out on ranks. It is built as `Engine(job, family, backend)`, with no weights filled in.

    Every rank calls every method, with the micro-batches of its own data-parallel replica.
    """

    layout: RankLayout
    _adamw: torch.optim.Optimizer
    #: What the library divides the gradients by as it reduces them.
    _gradient_divisor = 1

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        self._job, self._family, self._backend = job, family, backend
        self.loss_scale = LossScale(job.train.loss_scale) if job.train.precision == "fp16" else None
        #: The updates that were not skipped, which is what Adam's bias correction counts.
        self.optimizer_steps = 0

    @abstractmethod
    def weights_changed(self) -> None:
        """Call after writing to `weight` pieces, to bring every working copy up to date."""

    @abstractmethod
    def _share(self, held: Held, kind: Kind) -> Share | None:
        """None if this rank owns nothing of it."""

    @abstractmethod
    def _run_schedule(self, micro_batches: int, elements: int, training: bool) -> None:
        """Take the stages through their queued work, and in training reduce the gradients.

        `elements` is the size of the tensor that crosses a stage.
        """

    @abstractmethod
    def _update(self, gradient_factor: float | None) -> None:
        """Apply the gradients times `gradient_factor`, or with None drop them."""

    def _own_part(self, batch: Batch) -> Batch:
        return batch

    @property
    def dp_rank(self) -> int:
        return self.layout.place.dp

    @property
    def gradient_scale(self) -> float:
        """What `grad` pieces are multiplied by."""
        return (self.loss_scale.value if self.loss_scale else 1.0) / self._gradient_divisor

    def pieces(self, kind: Kind) -> Iterator[Piece]:
        """What this rank holds. Gradients are there between `backward` and `step`."""
        for held, share, is_replica in self._shares(kind):
            yield from held.shard.pieces(kind, held.shape, share.flat, share.start or 0, is_replica, not held.trained)

    def _shares(self, kind: Kind) -> Iterator[tuple[Held, Share, bool]]:
        place = self.layout.place
        for held in self.layout.held.values():
            if (kind == "weight" or held.trained) and (share := self._share(held, kind)):
                yield held, share, held.is_replica or (share.start is None and (place.dp, place.cp) != (0, 0))

    def set_optimizer_steps(self, steps: int) -> None:
        self.optimizer_steps = steps
        for state in self._adamw.state.values():
            state["step"].fill_(steps)

    def backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Compute and reduce the gradients of one global batch, and return its weighted mean loss."""
        weight = self._total_weight(micro_batches)
        weight = torch.where(weight > 0, weight, 1.0)
        self.layout.loss_factor = (self.loss_scale.value if self.loss_scale else 1.0) / weight
        return self._run(micro_batches, training=True) / weight

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """The summed loss and the total weight of one global batch, without dropout or gradients."""
        with torch.no_grad():
            return self._run(micro_batches, training=False), self._total_weight(micro_batches)

    def step(self, lr: float) -> StepResult:
        """Clip and apply the gradients. Gradients that are not finite are never applied."""
        scale, limit = self.gradient_scale, self._job.optimizer.clip_grad_norm
        norm = self._grad_norm() / scale
        finite = math.isfinite(norm)
        clip = min(limit / (norm + 1e-6), 1.0) if limit else 1.0
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._update(clip / scale if finite else None)
        self.optimizer_steps += finite
        if (used := self.loss_scale) is None:
            return StepResult(norm)
        self.loss_scale = used.after(not finite, self._job.train.loss_scale_window)
        return StepResult(norm if finite else None, used.value)

    def _grad_norm(self) -> float:
        counted = [share.flat for _, share, is_replica in self._shares("grad") if not is_replica]
        squared = torch.zeros(1, device=self._backend.device)
        if parts := [part for flat in counted for part in flat.split(_NORM_CHUNK)]:
            squared += torch.stack(torch._foreach_norm(parts, dtype=torch.float32)).square().sum().to(squared.device)
        return math.sqrt(self._backend.all_reduce(squared).item())

    def _total_weight(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        place = self.layout.place
        own = sum(micro.loss_weight for micro in micro_batches) if (place.pp, place.cp, place.tp) == (0, 0, 0) else 0
        return self._backend.all_reduce(self._backend.to_device(torch.tensor([own], dtype=torch.float32)))[0]

    def _run(self, micro_batches: Sequence[MicroBatch], training: bool) -> Tensor:
        """The global batch's summed loss."""
        parts = [self._own_part(micro.batch) for micro in micro_batches]
        work = [Work(p, micro.seed, self.layout.shapes(p)) for p, micro in zip(parts, micro_batches, strict=True)]
        # Every stage knows every shape, so none is exchanged: all micro-batches travel at the size of the largest.
        elements = max(packed_size(item.shapes) for item in work)
        for stage in self.layout.stages:
            stage.queue(work, elements, self.layout.loss_factor)
            if stage.training != training:
                stage.train(training)
        self._run_schedule(len(work), elements, training)
        total = torch.zeros(1, device=self._backend.device)
        if (losses := self.layout.stages[-1].losses) and self.layout.place.tp == 0:
            total += torch.stack(losses).sum()
        return self._backend.all_reduce(total)[0]
