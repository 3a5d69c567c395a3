"""The megatron engine: one update through megatron-core's pipeline schedules."""

# First, so that megatron-core is imported without its warnings.
from xbackend.engines.megatron import compat  # isort: skip

import functools
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.base import Engine, Share
from xbackend.engines.gradients import sum_over
from xbackend.engines.layout import Held, MeshCoordinates, RankLayout
from xbackend.engines.megatron.context import over_whole_sequence, own_part
from xbackend.engines.megatron.groups import make_groups
from xbackend.engines.megatron.layers import MegatronSplit
from xbackend.engines.megatron.optimizer import Optimizer, data_parallel
from xbackend.engines.megatron.stage import Chunk
from xbackend.family import Batch, Family
from xbackend.job.schema import Job, Parallel
from xbackend.pieces import Kind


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
        # Stops megatron from rescaling by the micro-batches and ranks: the stages normalise the loss.
        calculate_per_token_loss=True,
    )


def _with_token_count(loss: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Even a count of 0 will do, but megatron multiplies a loss without one by CP."""
    return loss, torch.zeros((), dtype=torch.int), {}


class MegatronEngine(Engine):
    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        super().__init__(job, family, backend)
        compat.point_at(backend)
        self._groups = groups = make_groups(job.parallel, backend)
        self.layout = RankLayout(
            job,
            family,
            backend,
            MeshCoordinates(groups.dp.rank(), groups.pp.rank(), groups.cp.rank(), groups.tp.rank()),
            MegatronSplit(groups.tp, job.parallel.sequence_parallel, family.dtype) if job.parallel.tp > 1 else None,
            over_ranks=functools.partial(over_whole_sequence, cp=groups.cp),
        )
        config = _schedule_config(job.parallel, family.dtype)
        tied = next((held.tensor for held in self.layout.held.values() if held.tied_across_stages), None)
        self._chunks = data_parallel(job, backend, [Chunk(config, stage, tied) for stage in self.layout.stages])
        self._state = Optimizer(job, self._chunks)
        self.optimizer = self._state.adamw
        no_sync = [chunk.no_sync for chunk in self._chunks]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        config.finalize_model_grads_func = self._finalize_gradients
        self._schedule = get_forward_backward_func()

    def weights_changed(self) -> None:
        self._state.publish_masters()

    def _share(self, held: Held, kind: Kind) -> Share | None:
        return self._state.share(held, kind)

    def _update(self, gradient_factor: float | None) -> None:
        if gradient_factor is not None:
            self._state.step(gradient_factor)

    def _own_part(self, batch: Batch) -> Batch:
        return own_part(batch, self._family.plan.sequence, self._groups.cp)

    def _run_schedule(self, micro_batches: int, elements: int, training: bool) -> None:
        if training:
            self._state.zero_grad()
        self._schedule(
            forward_step_func=lambda _, chunk: (chunk(), _with_token_count),
            data_iterator=[None for _ in self._chunks],
            model=self._chunks,
            num_microbatches=micro_batches,
            seq_length=elements * self._groups.cp.size(),  # The schedule divides it by CP.
            micro_batch_size=1,
            forward_only=not training,
        )

    def _finalize_gradients(self, chunks: list[Any], token_count: Tensor, **options: Any) -> None:
        finalize_model_grads(chunks, None, **options)
        # megatron would sum these only under sequence parallelism, or by the names of its own layers.
        partial = [held.tensor.main_grad for held in self.layout.held.values() if held.summed_over_tp]
        sum_over(self._groups.tp, partial, self._backend)
