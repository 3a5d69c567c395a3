"""The megatron engine: an update through megatron-core's pipeline schedules, data parallelism and optimizer.

The base class `Engine` normalises the loss and decides on clipping and loss scaling. Each pipeline stage has its own
queue of micro-batches, and packs all its outputs into one tensor of (packed elements, 1, 1) for the next stage. That is
why the schedules get no data iterator, and a hidden size and micro-batch size of 1.
"""

# This comes first, so that megatron-core is imported without its warnings.
from xbackend.engines.megatron import compat  # isort: skip

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.allocation import LocalTensor
from xbackend.engines.base import Engine, FlatShard
from xbackend.engines.experts.exchange import ExpertParallel
from xbackend.engines.gradients import all_reduce_gradients
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.megatron.context_parallel import shard_batch, sum_over_ranks, with_context_parallelism
from xbackend.engines.megatron.groups import make_process_groups
from xbackend.engines.megatron.layers import MegatronTensorParallel
from xbackend.engines.megatron.optimizer import MegatronAdamW, wrap_in_data_parallel
from xbackend.engines.megatron.stage import ModelChunk
from xbackend.family import Batch, Family
from xbackend.job.schema import Job, Parallel
from xbackend.pieces import StateKind

#: What megatron-core expects of a loss function: the loss, a count of tokens, and metrics.
_LossResult = tuple[Tensor, Tensor, dict[str, Tensor]]


class MegatronEngine(Engine):
    """Tensor, sequence, context, expert and (interleaved) pipeline parallelism, and data parallelism up to ZeRO 1."""

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        super().__init__(job, family, backend)
        compat.patch_megatron(backend)

        groups = make_process_groups(job.parallel, backend)
        self._groups = groups
        coordinates = MeshCoordinates(
            dp=groups.dp.rank(), pp=groups.pp.rank(), cp=groups.cp.rank(), tp=groups.tp.rank()
        )
        tensor_parallel = None
        if job.parallel.tp > 1:
            tensor_parallel = MegatronTensorParallel(
                groups.tp, sequence_parallel=job.parallel.sequence_parallel, dtype=family.dtype
            )
        expert_parallel = None
        if family.plan.experts and job.parallel.has_expert_groups:
            expert_parallel = ExpertParallel(groups.ep, replica=groups.expert_dp.rank())

        self.layout = RankLayout(
            job,
            family,
            backend,
            coordinates=coordinates,
            tensor_parallel=tensor_parallel,
            expert_parallel=expert_parallel,
            wrap_attention=functools.partial(with_context_parallelism, group=groups.cp),
            sum_over_sequence_ranks=functools.partial(sum_over_ranks, group=groups.cp),
        )
        for local in self.layout.tensors.values():
            if expert_parallel and local.is_expert:
                compat.mark_as_expert(local.tensor)

        config = _build_schedule_config(job.parallel, family.dtype)
        chunks = [ModelChunk(config, stage, self._find_tied_weight()) for stage in self.layout.stages]
        self._chunks = wrap_in_data_parallel(job, backend, chunks)
        self._megatron_optimizer = MegatronAdamW(job, self._chunks)
        self.optimizer = self._megatron_optimizer.adamws[0]

        # The interleaved schedule takes a list of these functions, and the other schedules take a single one.
        no_sync_functions = [chunk.no_sync for chunk in self._chunks]
        config.no_sync_func = no_sync_functions if len(self._chunks) > 1 else no_sync_functions[0]
        config.finalize_model_grads_func = self._finalize_gradients
        self._schedule = get_forward_backward_func()

    def weights_changed(self) -> None:
        self._megatron_optimizer.copy_masters_to_model()

    def _list_optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self._megatron_optimizer.adamws

    def _find_library_shard(self, local: LocalTensor, kind: StateKind) -> FlatShard | None:
        if not local.is_trained:
            return FlatShard(local.tensor.view(-1))
        return self._megatron_optimizer.shard(local.tensor, kind)

    def _apply_gradients(self, gradient_factor: float | None) -> None:
        # Skipped gradients need no clearing here, because the next schedule begins by zeroing them.
        if gradient_factor is not None:
            self._megatron_optimizer.step(gradient_factor)

    def _shard_batch(self, batch: Batch) -> Batch:
        return shard_batch(batch, self._family.plan.sequence, self._groups.cp)

    def _run_schedule(self, micro_batches: int, packed_elements: int, *, training: bool) -> None:
        if training:
            self._megatron_optimizer.zero_grad()

        # The schedule receives tensors of (seq_length / CP, micro_batch_size, hidden_size) from the previous stage.
        self._schedule(
            forward_step_func=_forward_step,
            data_iterator=[None for _ in self._chunks],
            model=self._chunks,
            num_microbatches=micro_batches,
            seq_length=packed_elements * self._groups.cp.size(),
            micro_batch_size=1,
            forward_only=not training,
        )

    def _find_tied_weight(self) -> Tensor | None:
        """Return this rank's copy of the weight that the first and the last stage share, if it has one."""
        for local in self.layout.tensors.values():
            if local.tied_across_stages:
                return local.tensor
        return None

    def _finalize_gradients(self, chunks: list[compat.DataParallelChunk], token_count: Tensor, **options: Any) -> None:
        """Reduce the gradients at the end of a schedule. They are not divided by megatron-core's `token_count`."""
        finalize_model_grads(chunks, None, **options)

        # megatron-core sums partial gradients only under sequence parallelism, or by the names of its own layers.
        partial_gradients = []
        for local in self.layout.tensors.values():
            if local.summed_over_tp:
                partial_gradients.append(compat.main_gradient(local.tensor))
        all_reduce_gradients(partial_gradients, self._groups.tp, self._backend)


def _build_schedule_config(parallel: Parallel, dtype: torch.dtype) -> compat.MegatronConfig:
    """Return the config for the schedules. Its sizes describe the packed tensor between stages, and not the model."""
    is_interleaved = parallel.virtual_stages > 1
    return TransformerConfig(
        num_layers=parallel.pp * parallel.virtual_stages,
        hidden_size=1,
        num_attention_heads=1,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages if is_interleaved else None,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        # With two ranks, both neighbours are the same rank, and an interleaved batch of sends would swap its tensors.
        batch_p2p_comm=not is_interleaved,
        batch_p2p_sync=False,
        # The default of this option is deprecated, and warns.
        cuda_graph_scope=[],
        # The stages normalise the loss, so megatron-core must not divide it by the micro-batches and the ranks.
        calculate_per_token_loss=True,
    )


def _forward_step(
    data_iterator: None, chunk: compat.DataParallelChunk
) -> tuple[Tensor, Callable[[Tensor], _LossResult]]:
    """Run a chunk's next micro-batch. The stage has queued its own data, so there is no iterator."""
    return chunk(), _loss_with_token_count


def _loss_with_token_count(loss: Tensor) -> _LossResult:
    """Return the loss with a dummy token count. Without a count, megatron-core would multiply it by the CP degree."""
    return loss, torch.zeros((), dtype=torch.int), {}
