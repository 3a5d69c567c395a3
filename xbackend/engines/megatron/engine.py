"""The megatron engine: one update through megatron-core's pipeline schedules."""

# First, so that megatron-core is imported without its warnings.
from xbackend.engines.megatron import compat  # isort: skip

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.base import Engine, MicroBatch, StepResult
from xbackend.engines.megatron.context import own_part
from xbackend.engines.megatron.groups import make_groups
from xbackend.engines.megatron.layout import RankLayout
from xbackend.engines.megatron.optimizer import Optimizer, data_parallel
from xbackend.engines.megatron.stage import Shapes, packed_size
from xbackend.family import Batch, Family
from xbackend.job.schema import Job, Parallel
from xbackend.pieces import Kind, Piece


def _schedule_config(parallel: Parallel, dtype: torch.dtype) -> Any:
    interleaved = parallel.virtual_stages > 1
    # The sizes describe the packed tensor that crosses a stage, not the model.
    return TransformerConfig(
        num_layers=parallel.pp * parallel.virtual_stages,
        hidden_size=1,
        num_attention_heads=1,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages if interleaved else None,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        # At PP 2 both neighbours are one rank, and an interleaved batch of sends would swap their tensors.
        batch_p2p_comm=not interleaved,
        batch_p2p_sync=False,
        cuda_graph_scope=[],  # Its default is deprecated, and warns.
        # Stops megatron from rescaling by the micro-batches and ranks: the loss is normalised here.
        calculate_per_token_loss=True,
    )


class MegatronEngine(Engine):
    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        compat.point_at(backend)
        self._job, self._family, self._backend = job, family, backend
        self._groups = make_groups(job.parallel, backend)
        self.dp_rank = self._groups.dp.rank()
        #: What the summed loss is multiplied by: the loss scale over the global batch's weight.
        self._loss_factor = torch.ones((), device=backend.device)

        config = _schedule_config(job.parallel, family.dtype)
        self._layout = RankLayout(job, family, backend, self._groups, config, lambda: self._loss_factor)
        self._chunks = data_parallel(job, backend, self._layout.stages)
        self._optimizer = Optimizer(job, backend, self._chunks)
        no_sync = [chunk.no_sync for chunk in self._chunks]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        config.finalize_model_grads_func = self._finalize_gradients
        self._schedule = get_forward_backward_func()

    def pieces(self, kind: Kind) -> Iterator[Piece]:
        for held in self._layout.held.values():
            yield from self._optimizer.pieces(held, kind)

    def weights_changed(self) -> None:
        self._optimizer.publish_masters()

    def backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        weight = self._total_weight(micro_batches)
        weight = torch.where(weight > 0, weight, 1.0)
        self._loss_factor = self._optimizer.loss_scale / weight
        self._optimizer.zero_grad()
        return self._run(micro_batches, training=True) / weight

    def step(self, lr: float) -> StepResult:
        return self._optimizer.step(lr)

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return self._run(micro_batches, training=False), self._total_weight(micro_batches)

    def _total_weight(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        own = torch.tensor([sum(micro.loss_weight for micro in micro_batches)], dtype=torch.float32)
        return self._backend.all_reduce(self._backend.to_device(own), group=self._groups.dp)[0]

    def _run(self, micro_batches: Sequence[MicroBatch], training: bool) -> Tensor:
        """Run the schedule, and return the global batch's summed loss."""
        parts = [own_part(micro.batch, self._family.plan.sequence, self._groups.cp) for micro in micro_batches]
        work = [(part, micro.seed, self._shapes(part)) for part, micro in zip(parts, micro_batches, strict=True)]
        # Every stage knows every shape, so none is exchanged: all micro-batches travel at the size of the largest.
        elements = max(packed_size(shapes) for _, _, shapes in work)

        def scaled_loss(loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """With a token count, even of 0, since megatron multiplies a loss without one by CP."""
            return loss * self._loss_factor, torch.zeros((), dtype=torch.int), loss.detach()

        def forward(queue: Iterator[tuple[Batch, int, Shapes]], chunk: Any) -> tuple[Tensor, Callable[..., Any]]:
            part, seed, shapes = next(queue)
            batch = {name: self._backend.to_device(tensor) for name, tensor in part.items()}
            return chunk(batch, seed, shapes, elements), scaled_loss

        for chunk in self._chunks:
            if chunk.training != training:
                chunk.train(training)
        losses = self._schedule(
            forward_step_func=forward,
            data_iterator=[iter(work) for _ in self._chunks],
            model=self._chunks,
            num_microbatches=len(work),
            seq_length=elements * self._groups.cp.size(),  # The schedule divides it by CP.
            micro_batch_size=1,
            forward_only=not training,
            force_all_reduce=not self._backend.has_reduce_scatter,
        )
        total = torch.zeros(1, device=self._backend.device)
        if losses and self._groups.tp.rank() == 0:
            total += torch.stack(losses).sum()
        return self._backend.all_reduce(total)[0]

    def _shapes(self, batch: Batch) -> Shapes:
        parts = self._groups.tp.size() if self._job.parallel.sequence_parallel else 1
        return {
            name: (shape[0], shape[1] // parts, *shape[2:]) if name in self._family.plan.sequence else shape
            for name, shape in self._family.stream_shapes(batch).items()
        }

    def _finalize_gradients(self, chunks: list[Any], token_count: Tensor, **options: Any) -> None:
        finalize_model_grads(chunks, None, **options)
        # megatron would sum these only under sequence parallelism, or by the names of its own layers.
        partial = [vars(held.tensor)["main_grad"] for held in self._layout.held.values() if held.summed_over_tp]
        if partial and self._groups.tp.size() > 1:
            summed = self._backend.all_reduce(torch.cat([g.view(-1) for g in partial]), group=self._groups.tp)
            torch._foreach_copy_([g.view(-1) for g in partial], summed.split([g.numel() for g in partial]))
