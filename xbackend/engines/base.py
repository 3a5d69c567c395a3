"""The Engine interface, and the arithmetic of an update, which is the same under every engine."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.layout import Held, RankLayout
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.optimizers.draws import seed_global_generators
from xbackend.engines.optimizers.ema import decay_at, move_averages
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.engines.stage import QueuedBatch, packed_size
from xbackend.family import Batch, Family
from xbackend.job.optimizer import AVERAGING
from xbackend.job.schema import Job
from xbackend.pieces import Kind, Piece
from xbackend.seeds import derive_seed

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
    optimizer: torch.optim.Optimizer
    #: The model's arithmetic in the latest `backward`, over all ranks.
    flops: Tensor
    _loss: Tensor
    #: What the library divides the gradients by as it reduces them.
    _gradient_divisor = 1

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        self._job, self._family, self._backend = job, family, backend
        self.loss_scale = LossScale(job.train.loss_scale) if job.train.precision == "fp16" else None
        #: The updates that were not skipped, which is what Adam's bias correction counts.
        self.optimizer_steps = 0
        self._averages: dict[str, Tensor] = {}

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
            if (kind == "weight" or held.trained) and (share := self._any_share(held, kind)):
                yield held, share, held.is_replica or (share.start is None and (place.dp, place.cp) != (0, 0))

    def _any_share(self, held: Held, kind: Kind) -> Share | None:
        if held.stored is not None:
            return Share(held.stored.view(-1))
        if kind != "ema":
            return self._share(held, kind)
        master = self._share(held, "weight")
        return master and Share(self._averages[held.shard.name], master.start)

    def _masters_by_name(self) -> dict[str, Tensor]:
        return {held.shard.name: share.flat for held, share, _ in self._shares("weight") if held.trained}

    def start_average(self) -> None:
        """From the present weights, if the job keeps one. There are `ema` pieces from here on."""
        if self._job.ema:
            self._averages = {name: x.to(torch.float32, copy=True) for name, x in self._masters_by_name().items()}

    def set_optimizer_steps(self, steps: int) -> None:
        self.optimizer_steps = steps
        # A whole optimizer has none here: its counts are part of its own state.
        for state in self.optimizer.state.values():
            state["step"].fill_(steps)

    def evaluation_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the weights are the model that the run has made so far: a schedule-free optimizer's average."""
        has_average = self._job.optimizer.name in AVERAGING and self.optimizer_steps > 0
        if has_average and isinstance(self.optimizer, UnshardedOptimizer):
            return self.optimizer.averaged()
        return contextlib.nullcontext()

    def backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Compute and reduce the gradients of one global batch, and return its weighted mean loss."""
        weight = self._total_weight(micro_batches)
        weight = torch.where(weight > 0, weight, 1.0)
        self.layout.loss_factor = (self.loss_scale.value if self.loss_scale else 1.0) / weight
        self._loss = self._run(micro_batches, training=True) / weight
        return self._loss

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """The summed loss and the total weight of one global batch, without dropout or gradients."""
        with torch.no_grad():
            return self._run(micro_batches, training=False), self._total_weight(micro_batches)

    def predict(self, batch: Batch, shape: Sequence[int], replicas: int) -> Tensor:
        """The whole `prediction`, of `shape`, for this replica's batch, in fp32.

        Only the first `replicas` have batches of their own. The others repeat those, in turn.
        """
        parallel, place = self._job.parallel, self.layout.place
        with torch.no_grad():
            # An interleaved schedule runs whole rounds only.
            self._run([MicroBatch(batch, 0.0, 0)] * (parallel.pp if parallel.virtual_stages > 1 else 1), training=False)
        gathered = torch.zeros(replicas, *shape, device=self._backend.device)
        if (own := self.layout.stages[-1].prediction) is not None and place.tp == 0 and place.dp < replicas:
            gathered[place.dp].tensor_split(parallel.cp, 1)[place.cp].copy_(own)
        return self._backend.all_reduce(gathered)[place.dp % replicas]

    def step(self, lr: float) -> StepResult:
        """Clip and apply the gradients. They are never applied unless they and their loss are finite."""
        scale, limit = self.gradient_scale, self._job.optimizer.clip_grad_norm
        with self._backend.computing():
            norm = self._grad_norm() / scale
        finite = math.isfinite(norm)
        clip = min(limit / (norm + 1e-6), 1.0) if limit else 1.0
        for group in self.optimizer.param_groups:
            group["lr"] = lr
            if group.get("fused") and not self._backend.has_fused_adamw:
                group.update(fused=False, foreach=True)
        # Replicas must stay alike under an optimizer that draws random numbers.
        seed = derive_seed(self._job.train.seed, "optimizer", self.optimizer_steps)
        self._backend.seed(seed)
        seed_global_generators(seed)
        with self._backend.computing():
            self._update(clip / scale if finite else None)
            self.optimizer_steps += finite
            if finite and self._job.ema:
                move_averages(self._averages, self._masters_by_name(), decay_at(self._job.ema, self.optimizer_steps))
        if (used := self.loss_scale) is None:
            return StepResult(norm)
        self.loss_scale = used.after(not finite, self._job.train.loss_scale_window)
        return StepResult(norm if finite else None, used.value)

    def _grad_norm(self) -> float:
        counted = [share.flat for _, share, is_replica in self._shares("grad") if not is_replica]
        squared = 0 * self._loss.reshape(1)  # NaN if the loss is not finite, without waiting for the device to say.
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
        work = [
            QueuedBatch(p, micro.seed, self.layout.shapes(p)) for p, micro in zip(parts, micro_batches, strict=True)
        ]
        # Every stage knows every shape, so none is exchanged: all micro-batches travel at the size of the largest.
        elements = max(packed_size(item.shapes) for item in work)
        self.layout.flops.total = 0
        for stage in self.layout.stages:
            stage.queue(work, elements, self.layout.loss_factor)
            if stage.training != training:
                stage.train(training)
        with self._backend.computing():
            self._run_schedule(len(work), elements, training)
        totals = self._backend.to_device(torch.tensor([0.0, self.layout.flops.total]))
        if (losses := self.layout.stages[-1].losses) and self.layout.place.tp == 0:
            totals[0] += torch.stack(losses).sum()
        totals = self._backend.all_reduce(totals)
        self.flops = totals[1]
        return totals[0]
