"""megatron-core's data parallelism and optimizer. Every use of their private names is here, for version 0.16."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.adamw import create_state
from xbackend.engines.base import StepResult
from xbackend.engines.megatron.compat import cuda_type_names
from xbackend.engines.megatron.layout import Held
from xbackend.engines.megatron.stage import Stage
from xbackend.family import DTYPES
from xbackend.job.schema import Job
from xbackend.pieces import Kind, Piece

#: torch's fp32 norm on CPU loses digits over a longer vector, by an amount that would depend on the layout.
_NORM_CHUNK = 1 << 18


def data_parallel(job: Job, backend: Backend, stages: Sequence[Stage]) -> list[Any]:
    parallel = job.parallel
    has_peers = job.dp * parallel.cp > 1
    overlap_reduce = has_peers if parallel.overlap_grad_reduce is None else parallel.overlap_grad_reduce
    overlap_gather = has_peers if parallel.overlap_param_gather is None else parallel.overlap_param_gather
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=parallel.zero == 1,
        overlap_grad_reduce=overlap_reduce,
        overlap_param_gather=overlap_gather and parallel.zero == 1,
        bucket_size=parallel.bucket_elements or backend.bucket_elements,
    )
    # A later virtual stage's reduction overlaps with the whole of the one before it, so it needs no buckets.
    chunks = [
        DistributedDataParallel(stage.config, config, stage, disable_bucketing=index > 0)
        for index, stage in enumerate(stages)
    ]
    for chunk in chunks:
        chunk.force_all_reduce = not backend.has_reduce_scatter
    return chunks


class Optimizer:
    """AdamW on fp32 masters, which `parallel.zero = 1` shards over the data- and context-parallel ranks."""

    def __init__(self, job: Job, backend: Backend, chunks: list[Any]) -> None:
        self._job, self._backend, self._chunks = job, backend, chunks
        self._sharded = job.parallel.zero == 1
        settings, precision = job.optimizer, job.train.precision
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            params_dtype=DTYPES[precision],
            initial_loss_scale=job.train.loss_scale,
            loss_scale_window=job.train.loss_scale_window,
            hysteresis=1,
            use_distributed_optimizer=self._sharded,
        )
        exempt = ParamKey(predicate=ParamPredicate("exempt", lambda p: p.ndim < 2 and not settings.decay_1d))
        with cuda_type_names(p for chunk in chunks for p in chunk.parameters()), torch.no_grad():
            chain = get_megatron_optimizer(config, chunks, {exempt: {"wd_mult": 0.0}}, use_gloo_process_groups=False)
        (self._inner,) = chain.chained_optimizers
        for group in self._inner.param_groups:
            # megatron leaves the multiplier to its scheduler, without which norms and biases would be decayed.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            group["fused"] = True
        create_state(self._inner.optimizer)

    @property
    def loss_scale(self) -> Tensor:
        scale: Tensor = self._inner.get_loss_scale()
        return scale.reshape(())

    def zero_grad(self) -> None:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
        self._inner.zero_grad()

    @torch.no_grad()
    def step(self, lr: float) -> StepResult:
        """megatron's own `step`, but for the norm: without Apex it waits for the device once per tensor."""
        scale = float(self.loss_scale) if self._job.train.precision == "fp16" else None
        if self._inner.prepare_grads():
            return StepResult(None, scale)
        norm = self._grad_norm()
        if math.isfinite(norm):
            limit = self._job.optimizer.clip_grad_norm
            gradients = [p.grad for p in self._inner.get_parameters()]
            if gradients and 0 < limit < norm + 1e-6:
                torch._foreach_mul_(gradients, limit / (norm + 1e-6))
            for group in self._inner.param_groups:
                group["lr"] = lr
            self._inner.step_with_ready_grads()
        return StepResult(norm, scale)

    def _grad_norm(self) -> float:
        parts = [part for g in self._inner.get_main_grads_for_grad_norm() for part in g.view(-1).split(_NORM_CHUNK)]
        norms = torch._foreach_norm([*parts, torch.zeros(1, device=self._backend.device)])
        squared = torch.stack(norms).square().sum().reshape(1)
        return math.sqrt(self._backend.all_reduce(squared, group=self._inner.get_grad_stats_parallel_group()).item())

    def pieces(self, held: Held, kind: Kind) -> Iterator[Piece]:
        tensor: Any = held.tensor
        owned = self._owned(tensor)
        if not owned or (kind != "weight" and not tensor.requires_grad):
            return
        if kind == "weight" and getattr(tensor, "main_param", None) is not None:
            flat = tensor.main_param.view(-1)
        else:
            flat = (tensor.main_grad if kind == "grad" else tensor.detach()).view(-1)[owned.start : owned.stop]
        yield from held.shard.pieces(kind, tuple(tensor.shape), flat, owned.start)

    def _owned(self, tensor: Tensor) -> range:
        if not self._sharded or not tensor.requires_grad:
            return range(tensor.numel())
        if tensor not in self._inner.model_param_gbuf_map:
            return range(0)
        owned = self._inner._get_model_param_range_map(tensor)["param"]
        return range(owned.start, owned.end)

    @torch.no_grad()
    def publish_masters(self) -> None:
        """Round the masters into the working weights, and gather those from their owners."""
        if self._sharded or self._job.train.precision != "fp32":
            self._inner._copy_main_params_to_model_params()
        if self._sharded:
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)
