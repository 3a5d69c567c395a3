"""The Engine interface, and the steps of an update that all engines share: loss averaging, clipping and loss scaling.

Each subclass wraps one library: megatron-core, DeepSpeed, or torch's DTensor and FSDP. The training loop calls
`backward` and `step` once per global batch. Checkpoints and weight loading use `pieces`, which yields writable views of
this rank's shards, each with its offset in the unsharded tensor.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.allocation import LocalTensor
from xbackend.engines.experts.balancing import Balancer
from xbackend.engines.layout import RankLayout
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.optimizers.ema import compute_ema_decay, update_averages
from xbackend.engines.optimizers.seeding import seed_global_generators
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.engines.stage import QueuedBatch, count_packed_elements
from xbackend.family import Batch, Family
from xbackend.job.optimizer import AVERAGING_OPTIMIZERS
from xbackend.job.schema import Job
from xbackend.libraries.torch_compat import foreach_norm
from xbackend.pieces import Piece, StateKind
from xbackend.seeds import derive_seed

#: Norms are taken over at most this many elements at a time. Over a longer vector, torch's fp32 norm on the CPU loses
#: digits, by an amount that would depend on the layout.
_NORM_CHUNK_ELEMENTS = 1 << 18
#: Clipping adds this to the norm that it divides by, as `torch.nn.utils.clip_grad_norm_` does.
_CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch of one data-parallel replica."""

    #: The inputs and targets, on the host. Context parallelism has not split their sequence yet.
    batch: Batch
    #: The micro-batch's weight in the mean loss, such as its number of labels.
    loss_weight: float
    #: The seed of its dropout masks.
    seed: int


@dataclass(frozen=True)
class StepResult:
    """The outcome of an optimizer step."""

    #: The gradient norm before clipping. For a skipped update it is None in fp16, and inf or NaN in other precisions.
    grad_norm: float | None
    #: The loss scale that the update used, or None if the precision is not fp16.
    loss_scale: float | None = None


class Evaluation(NamedTuple):
    """The loss of one global batch. The mean loss is the quotient of the two sums."""

    summed_loss: Tensor
    total_weight: Tensor
    #: The sum for each of the family's `metric_names`.
    summed_metrics: Tensor


class _BatchSums(NamedTuple):
    """What one global batch adds up to over all ranks."""

    loss: Tensor
    flops: Tensor
    tokens: Tensor
    metrics: Tensor


@dataclass(frozen=True)
class FlatShard:
    """The elements of a flattened local tensor that one data-parallel rank has."""

    flat: Tensor
    #: The index of the first element, or None if the tensor is replicated over the data-parallel ranks.
    start: int | None = None
    #: With more than one run, the tensor is cut into that many equal parts, and `flat` has the same range of each.
    runs: int = 1


class Engine(ABC):
    """A family's model, laid out on ranks, with its optimizer.

    A new engine has no weights filled in: write them through `pieces` and `fill_nf4_weights`, and then call
    `weights_changed`. An update is `backward` followed by `step`. Every rank calls every method, with the micro-batches
    of its own data-parallel replica.

    A subclass connects one library. It sets `layout` and `optimizer`, and implements the abstract methods.
    """

    layout: RankLayout
    optimizer: torch.optim.Optimizer
    #: The model's FLOPs in the latest `backward`, summed over all ranks.
    flops: Tensor
    #: The number of tokens in the latest `backward`'s global batch.
    tokens: Tensor
    #: The latest `backward`'s mean for each of the family's `metric_names`.
    metrics: Tensor
    #: The mean loss of the latest `backward`.
    _loss: Tensor
    #: The library divides the gradients by this as it reduces them.
    _gradient_divisor = 1

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        self._job = job
        self._family = family
        self._backend = backend
        self.loss_scale = LossScale(job.train.loss_scale) if job.train.precision == "fp16" else None
        #: The number of updates that were not skipped, which is what Adam's bias correction counts.
        self.optimizer_steps = 0
        #: The moving average of this rank's shard of each master weight, by parameter name.
        self._averages: dict[str, Tensor] = {}

    @abstractmethod
    def weights_changed(self) -> None:
        """Bring every working copy of the weights up to date. Call this after writing to `weight` pieces."""

    @abstractmethod
    def _find_library_shard(self, local: LocalTensor, kind: StateKind) -> FlatShard | None:
        """Return this rank's shard of a weight, gradient or moment that the library keeps, or None if it has none."""

    @abstractmethod
    def _run_schedule(self, micro_batches: int, packed_elements: int, *, training: bool) -> None:
        """Run the micro-batches that the stages have queued. In training, also compute and reduce the gradients.

        `packed_elements` is the size of the tensor that crosses between stages.
        """

    @abstractmethod
    def _apply_gradients(self, gradient_factor: float | None) -> None:
        """Step the optimizer with the gradients times `gradient_factor`. With None, discard the gradients."""

    def _list_optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """Return all of this rank's optimizers. A library may have a second one for the experts."""
        return [self.optimizer]

    def _shard_batch(self, batch: Batch) -> Batch:
        """Return this rank's part of a micro-batch, which is all of it without context parallelism."""
        return batch

    @property
    def dp_rank(self) -> int:
        return self.layout.coordinates.dp

    @property
    def balancer(self) -> Balancer:
        """What balances the model's experts. Its `metrics` are those of the latest `backward`."""
        return self.layout.experts.balancer

    @property
    def gradient_scale(self) -> float:
        """The factor by which `grad` pieces are larger than the true gradients."""
        return self._loss_scale_value() / self._gradient_divisor

    def pieces(self, kind: StateKind) -> Iterator[Piece]:
        """Yield writable views of this rank's weights, gradients, Adam moments or moving averages.

        For a trained parameter, the kind "weight" is the master copy that the optimizer updates, usually in fp32.
        Gradients exist only between `backward` and `step`. Frozen weights in NF4 have no views, and are left out.
        """
        for local, shard in self._iterate_shards(kind):
            for index, run in enumerate(shard.flat.chunk(shard.runs)):
                yield from local.spec.pieces(
                    kind,
                    local.shape,
                    run,
                    start=(shard.start or 0) + index * math.prod(local.shape) // shard.runs,
                    is_replica=self._is_replica(local, shard),
                    is_frozen=not local.is_trained,
                )

    def fill_nf4_weights(self, fill: Callable[[list[Piece]], None], dtype: torch.dtype) -> None:
        """Set the frozen weights that are stored in NF4, with only one of them unquantized at a time.

        `fill` is called for each weight, and writes its values into pieces of `dtype` on the host.
        """
        for local in self.layout.tensors.values():
            if local.nf4 is None:
                continue
            values = torch.zeros(local.shape, dtype=dtype)
            fill(list(local.spec.pieces("weight", local.shape, values.view(-1), is_frozen=True)))
            local.write(values)

    def start_average(self) -> None:
        """Start the moving average at the current weights, if the job keeps one. `ema` pieces exist from then on."""
        if self._job.ema:
            masters = self._master_weights()
            self._averages = {name: master.to(torch.float32, copy=True) for name, master in masters.items()}

    def set_optimizer_steps(self, steps: int) -> None:
        """Set the number of updates so far, when a run resumes."""
        self.optimizer_steps = steps
        # An UnshardedOptimizer has nothing here, because it restores its counts along with the rest of its state.
        for optimizer in self._list_optimizers():
            for state in optimizer.state.values():
                state["step"].fill_(steps)

    def evaluation_weights(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the weights are those to evaluate and export.

        These differ from the training weights only under a schedule-free optimizer, whose model is an average.
        """
        has_average = self._job.optimizer.name in AVERAGING_OPTIMIZERS and self.optimizer_steps > 0
        if has_average and isinstance(self.optimizer, UnshardedOptimizer):
            return self.optimizer.averaged_weights()
        return contextlib.nullcontext()

    def backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Compute and reduce the gradients of one global batch, and return its weighted mean loss."""
        total_weight = self._total_weight(micro_batches)
        # A batch without any label has the loss 0, and not NaN.
        total_weight = torch.where(total_weight > 0, total_weight, 1.0)

        self.layout.loss_factor = self._loss_scale_value() / total_weight
        self.balancer.start_update()
        sums = self._run_batch(micro_batches, training=True)
        self.balancer.finish_update(total_weight)
        self._loss = sums.loss / total_weight
        self.metrics = sums.metrics / total_weight
        self.flops = sums.flops
        self.tokens = sums.tokens
        return self._loss

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Evaluation:
        """Compute the loss of one global batch, without dropout or gradients."""
        with torch.no_grad():
            sums = self._run_batch(micro_batches, training=False)
            return Evaluation(sums.loss, self._total_weight(micro_batches), sums.metrics)

    def score(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Return the family's scores for every sample of one global batch, as (samples, score count), on all ranks."""
        with torch.no_grad():
            self._run_batch(micro_batches, training=False)

        # One rank of each replica writes its part into zeros, so the sum over all ranks gathers the parts.
        job = self._job
        coordinates = self.layout.coordinates
        scores = torch.zeros(job.global_batch_size, self._family.score_count, device=self._backend.device)
        local_scores = self.layout.stages[-1].scores
        if local_scores and coordinates.tp == 0 and coordinates.cp == 0:
            scores.chunk(job.dp)[coordinates.dp].copy_(torch.cat(local_scores))
        return self._backend.all_reduce(scores)

    def predict(self, batch: Batch, shape: Sequence[int], replicas: int) -> Tensor:
        """Return the model's prediction for this replica's batch, in fp32, on every rank of the replica.

        Args:
            batch: The inputs of this rank's data-parallel replica.
            shape: The shape of the unsharded prediction, (batch, sequence, ...).
            replicas: The number of data-parallel replicas that have batches of their own. The others repeat those
                batches in turn.
        """
        parallel = self._job.parallel
        coordinates = self.layout.coordinates

        # An interleaved schedule needs as many micro-batches as the pipeline has ranks.
        repeats = parallel.pp if parallel.virtual_stages > 1 else 1
        with torch.no_grad():
            self._run_batch([MicroBatch(batch, loss_weight=0.0, seed=0)] * repeats, training=False)

        # One rank writes each part into zeros, so the sum over all ranks gathers the parts.
        predictions = torch.zeros(replicas, *shape, device=self._backend.device)
        local_part = self.layout.stages[-1].prediction
        if local_part is not None and coordinates.tp == 0 and coordinates.dp < replicas:
            sequence_parts = predictions[coordinates.dp].tensor_split(parallel.cp, 1)
            sequence_parts[coordinates.cp].copy_(local_part)
        predictions = self._backend.all_reduce(predictions)
        return predictions[coordinates.dp % replicas]

    def step(self, lr: float) -> StepResult:
        """Clip the gradients and apply them. The update is skipped unless the gradients and the loss are finite.

        In order, this measures the global gradient norm, steps the optimizer at the rate `lr`, updates the moving
        average of the weights and the routers' biases, and in fp16 adjusts the loss scale. It also reseeds the global
        random generators.
        """
        gradient_scale = self.gradient_scale
        with self._backend.computing():
            grad_norm = self._scaled_grad_norm() / gradient_scale
        is_finite = math.isfinite(grad_norm)

        self._prepare_optimizer(lr)
        with self._backend.computing():
            if is_finite:
                self._apply_gradients(self._clip_factor(grad_norm) / gradient_scale)
                self.optimizer_steps += 1
                self._update_averages()
                self.balancer.update_biases()
            else:
                self._apply_gradients(None)

        used_scale = self.loss_scale
        if used_scale is None:
            return StepResult(grad_norm)
        self.loss_scale = used_scale.after_update(overflowed=not is_finite, window=self._job.train.loss_scale_window)
        return StepResult(grad_norm if is_finite else None, used_scale.value)

    def _loss_scale_value(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _clip_factor(self, grad_norm: float) -> float:
        """Return the factor that scales the gradient norm down to `optimizer.clip_grad_norm`, or 1 without a limit."""
        max_norm = self._job.optimizer.clip_grad_norm
        if not max_norm:
            return 1.0
        return min(max_norm / (grad_norm + _CLIP_EPSILON), 1.0)

    def _prepare_optimizer(self, lr: float) -> None:
        """Set the learning rate, choose AdamW's kernel, and seed the generators for the next step."""
        for optimizer in self._list_optimizers():
            for group in optimizer.param_groups:
                group["lr"] = lr
                if group.get("fused") and not self._backend.has_fused_adamw:
                    group.update(fused=False, foreach=True)

        # Some optimizers draw random numbers, and the replicas must stay alike under those too.
        seed = derive_seed(self._job.train.seed, "optimizer", self.optimizer_steps)
        self._backend.seed(seed)
        seed_global_generators(seed)

    def _update_averages(self) -> None:
        if self._job.ema:
            decay = compute_ema_decay(self._job.ema, self.optimizer_steps)
            update_averages(self._averages, self._master_weights(), decay)

    def _scaled_grad_norm(self) -> float:
        """Return the norm of all the ranks' gradients, which still include `gradient_scale`."""
        chunks: list[Tensor] = []
        for local, shard in self._iterate_shards("grad"):
            if not self._is_replica(local, shard):
                chunks.extend(shard.flat.split(_NORM_CHUNK_ELEMENTS))

        # `0 * loss` is NaN if the loss is not finite, so the norm detects that too without another device sync.
        squared_norm = 0 * self._loss.reshape(1)
        if chunks:
            chunk_norms = torch.stack(list(foreach_norm(chunks)))
            squared_norm += chunk_norms.square().sum().to(squared_norm.device)
        return math.sqrt(self._backend.all_reduce(squared_norm).item())

    @property
    def _is_first_rank_of_replica(self) -> bool:
        """Every rank of a replica has the same micro-batches, so only this one counts their weights and tokens."""
        coordinates = self.layout.coordinates
        return coordinates.pp == 0 and coordinates.cp == 0 and coordinates.tp == 0

    def _total_weight(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Return the sum of the loss weights of the global batch."""
        local_weight = 0.0
        if self._is_first_rank_of_replica:
            local_weight = sum(micro_batch.loss_weight for micro_batch in micro_batches)

        weight = self._backend.to_device(torch.tensor([local_weight], dtype=torch.float32))
        return self._backend.all_reduce(weight)[0]

    def _prepare_local_batch(self, micro_batch: MicroBatch, *, training: bool) -> QueuedBatch:
        """Return this rank's part of a micro-batch, ready for the stages."""
        parallel = self._job.parallel
        sequence_ranks = parallel.cp * parallel.tp if parallel.sequence_parallel else parallel.cp
        padded = self._family.pad_batch(micro_batch.batch, sequence_ranks)
        local_batch = self._family.finish_local_batch(self._shard_batch(padded))
        if training:
            cp_rank = self.layout.coordinates.cp
            routed = self.layout.experts.describe_training_batch(padded, unpadded=micro_batch.batch, cp_rank=cp_rank)
            local_batch = {**local_batch, **routed}
        return QueuedBatch(local_batch, micro_batch.seed, self.layout.local_stream_shapes(local_batch))

    def _run_batch(self, micro_batches: Sequence[MicroBatch], *, training: bool) -> _BatchSums:
        """Run one global batch through the stages, and return its sums over all replicas."""
        queued_batches = [self._prepare_local_batch(micro_batch, training=training) for micro_batch in micro_batches]

        # Every stage can compute every shape, so none is exchanged. All micro-batches travel at the largest's size.
        packed_elements = max(count_packed_elements(queued.shapes) for queued in queued_batches)
        self.layout.flops.total = 0
        for stage in self.layout.stages:
            stage.queue(queued_batches, packed_elements, self.layout.loss_factor)
            if stage.training != training:
                stage.train(training)

        with self._backend.computing():
            self._run_schedule(len(queued_batches), packed_elements, training=training)
        return self._sum_over_ranks(micro_batches)

    def _sum_over_ranks(self, micro_batches: Sequence[MicroBatch]) -> _BatchSums:
        """Add up the results of the batch that has just run, in one collective."""
        tokens = 0
        if self._is_first_rank_of_replica:
            tokens = sum(self._count_tokens(micro_batch.batch) for micro_batch in micro_batches)

        metric_zeros = [0.0] * len(self._family.metric_names)
        totals = self._backend.to_device(torch.tensor([0.0, self.layout.flops.total, tokens, *metric_zeros]))
        sums = _BatchSums(loss=totals[0], flops=totals[1], tokens=totals[2], metrics=totals[3:])

        # Tensor-parallel ranks have the same loss and metrics, so only one of them adds those.
        last_stage = self.layout.stages[-1]
        if last_stage.losses and self.layout.coordinates.tp == 0:
            sums.loss.add_(torch.stack(last_stage.losses).sum())
            if last_stage.metrics or self._family.metric_names:
                sums.metrics.add_(self._sum_metrics(last_stage.metrics))

        # The fields of `sums` are views of `totals`, which is reduced in place.
        self._backend.all_reduce(totals)
        return sums

    def _sum_metrics(self, metrics: list[Tensor]) -> Tensor:
        """Add up the micro-batches' `metrics`. Broadcasting would hide a stream that does not fit their names."""
        names = self._family.metric_names
        if not metrics or metrics[0].shape != (len(names),):
            raise ValueError(f"the family's stream `metrics` must have one value for each of its metric_names {names}")
        return torch.stack(metrics).sum(dim=0)

    def _count_tokens(self, batch: Batch) -> int:
        """Count a micro-batch's tokens, from the first tensor that passes between blocks: (batch, tokens, ...)."""
        first_shape = next(iter(self._family.stream_shapes(batch).values()))
        return first_shape[0] * first_shape[1]

    def _iterate_shards(self, kind: StateKind) -> Iterator[tuple[LocalTensor, FlatShard]]:
        """Yield each tensor of which this rank has some state of the given kind, with its shard of that state."""
        for local in self.layout.tensors.values():
            if kind != "weight" and not local.is_trained:
                continue
            shard = self._find_shard(local, kind)
            if shard is not None:
                yield local, shard

    def _find_shard(self, local: LocalTensor, kind: StateKind) -> FlatShard | None:
        """Return this rank's shard of one kind of a tensor's state, or None if it has none.

        A frozen weight that is kept in float8 or on the host is in `local.stored`. A moving average is in
        `self._averages`, and is sharded like its master weight. The library keeps everything else.
        """
        if local.nf4 is not None:
            return None
        if local.stored is not None:
            return FlatShard(local.stored.view(-1))
        if kind != "ema":
            return self._find_library_shard(local, kind)

        master = self._find_library_shard(local, "weight")
        if master is None:
            return None
        return replace(master, flat=self._averages[local.spec.name])

    def _is_replica(self, local: LocalTensor, shard: FlatShard) -> bool:
        """Return whether `shard` duplicates a lower rank's values, so that norms and checkpoints must skip it."""
        if local.is_replica:
            return True
        coordinates = self.layout.coordinates
        is_replicated = shard.start is None
        if local.is_expert and self.layout.expert_parallel:
            return is_replicated and self.layout.expert_parallel.replica > 0
        return is_replicated and (coordinates.dp > 0 or coordinates.cp > 0)

    def _master_weights(self) -> dict[str, Tensor]:
        """Return this rank's flat shard of each trained weight, by parameter name."""
        return {local.spec.name: shard.flat for local, shard in self._iterate_shards("weight") if local.is_trained}
