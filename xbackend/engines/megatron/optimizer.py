"""megatron-core's data parallelism and optimizer. Every use of their private names is here, for version 0.16."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate

from xbackend.backend import Backend
from xbackend.engines.base import Share
from xbackend.engines.layout import Held
from xbackend.engines.megatron.compat import cuda_type_names
from xbackend.engines.megatron.stage import Chunk
from xbackend.engines.optimizers.adamw import create_state, is_decayed, scale_gradients
from xbackend.family import DTYPES
from xbackend.job.optimizer import adamw_arguments
from xbackend.job.schema import Job
from xbackend.pieces import Kind


def data_parallel(job: Job, backend: Backend, stages: Sequence[Chunk]) -> list[Any]:
    parallel = job.parallel
    has_peers = job.dp * parallel.cp > 1
    overlap_reduce = has_peers if parallel.overlap_grad_reduce is None else parallel.overlap_grad_reduce
    overlap_gather = has_peers if parallel.overlap_param_gather is None else parallel.overlap_param_gather
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=job.train.fp32_gradients,
        use_distributed_optimizer=parallel.zero == 1,
        overlap_grad_reduce=overlap_reduce,
        overlap_param_gather=overlap_gather and parallel.zero == 1,
        bucket_size=parallel.bucket_elements or backend.bucket_elements,
    )
    # A later virtual stage's reduction overlaps with the whole of the one before it, so it needs no buckets.
    return [
        DistributedDataParallel(stage.config, config, stage, disable_bucketing=index > 0)
        for index, stage in enumerate(stages)
    ]


class Optimizer:
    """AdamW on fp32 masters, which `parallel.zero = 1` shards over the data- and context-parallel ranks."""

    def __init__(self, job: Job, chunks: list[Any]) -> None:
        self._job, self._chunks = job, chunks
        self._sharded = job.parallel.zero == 1
        settings, precision = job.optimizer, job.train.precision
        betas, eps = adamw_arguments(settings)
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=betas[0],
            adam_beta2=betas[1],
            adam_eps=eps,
            weight_decay=settings.weight_decay,
            # For fp16 too: this gives it fp32 masters, and leaves the loss scale to the engine.
            bf16=precision != "fp32",
            params_dtype=DTYPES[precision],
            use_distributed_optimizer=self._sharded,
        )
        exempt = ParamKey(predicate=ParamPredicate("exempt", lambda p: not is_decayed(p.ndim, settings)))
        with cuda_type_names(p for chunk in chunks for p in chunk.parameters()), torch.no_grad():
            chain = get_megatron_optimizer(config, chunks, {exempt: {"wd_mult": 0.0}}, use_gloo_process_groups=False)
        (self._inner,) = chain.chained_optimizers
        for group in self._inner.param_groups:
            # megatron leaves the multiplier to its scheduler, without which norms and biases would be decayed.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            group["fused"] = True
        self.adamw: torch.optim.Optimizer = self._inner.optimizer
        create_state(self.adamw, self._inner.get_parameters())

    def zero_grad(self) -> None:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
        self._inner.zero_grad()

    @torch.no_grad()
    def step(self, gradient_factor: float) -> None:
        """megatron's own `step`, but for the norm: without Apex it waits for the device once per tensor."""
        self._inner.prepare_grads()
        scale_gradients(self._inner.get_parameters(), gradient_factor)
        self._inner.step_with_ready_grads()

    def share(self, held: Held, kind: Kind) -> Share | None:
        tensor, owned = held.tensor, slice(None)
        if not held.trained:
            return Share(tensor.view(-1))
        if not self._sharded:
            master = getattr(tensor, "main_param", tensor)
        elif tensor in self._inner.model_param_gbuf_map:
            span = self._inner._get_model_param_range_map(tensor)["param"]
            owned, master = (
                slice(span.start, span.end),
                self._inner._get_main_param_and_optimizer_states(tensor)["param"],
            )
        else:
            return None
        if kind == "grad":
            return Share(tensor.main_grad.view(-1)[owned], owned.start)
        return Share((master if kind == "weight" else self.adamw.state[master][kind]).detach().view(-1), owned.start)

    @torch.no_grad()
    def publish_masters(self) -> None:
        """Round the masters into the working weights, and gather those from their owners."""
        if self._sharded or self._job.train.precision != "fp32":
            self._inner._copy_main_params_to_model_params()
        if self._sharded:
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)
