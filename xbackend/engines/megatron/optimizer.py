"""megatron-core's data parallelism and optimizer, set up from a job.

A model chunk is megatron-core's term for one pipeline stage on a rank. An interleaved pipeline gives a rank several.
"""

from collections.abc import Sequence

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from xbackend.backend import Backend
from xbackend.engines.base import FlatShard
from xbackend.engines.megatron import compat
from xbackend.engines.megatron.stage import ModelChunk
from xbackend.engines.optimizers.adamw import allocate_adam_state, is_decayed, scale_gradients
from xbackend.family import DTYPES
from xbackend.job.optimizer import adamw_arguments
from xbackend.job.schema import Job
from xbackend.pieces import StateKind


def wrap_in_data_parallel(job: Job, backend: Backend, chunks: Sequence[ModelChunk]) -> list[compat.DataParallelChunk]:
    """Wrap each of a rank's model chunks in DistributedDataParallel, which reduces gradients in buckets."""
    parallel = job.parallel
    is_sharded = parallel.zero == 1

    # By default, communication overlaps with computation whenever there is another rank to communicate with.
    has_peers = job.dp * parallel.cp > 1
    overlap_reduce = has_peers if parallel.overlap_grad_reduce is None else parallel.overlap_grad_reduce
    overlap_gather = has_peers if parallel.overlap_param_gather is None else parallel.overlap_param_gather

    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=job.train.fp32_gradients,
        use_distributed_optimizer=is_sharded,
        overlap_grad_reduce=overlap_reduce,
        overlap_param_gather=overlap_gather and is_sharded,
        bucket_size=parallel.bucket_elements or backend.bucket_elements,
    )
    # A later chunk's reduction overlaps with all of the backward pass of the chunk before it, so it needs no buckets.
    return [
        DistributedDataParallel(chunk.config, config, chunk, disable_bucketing=index > 0)
        for index, chunk in enumerate(chunks)
    ]


class MegatronAdamW:
    """megatron-core's optimizer: torch's AdamW on fp32 master weights.

    With `parallel.zero = 1`, the masters and the moments are sharded over the data- and context-parallel ranks.
    Experts that have replicas of their own get a second optimizer, which is sharded over those.
    """

    def __init__(self, job: Job, chunks: list[compat.DataParallelChunk]) -> None:
        self._chunks = chunks
        self._is_sharded = job.parallel.zero == 1
        self._is_half_precision = job.train.precision != "fp32"
        #: megatron-core's optimizers, by whether they are for the experts.
        self._inner = self._build(job)
        #: The torch optimizers inside megatron-core's.
        self.adamws: list[torch.optim.Optimizer] = [inner.optimizer for inner in self._inner.values()]

        for inner in self._inner.values():
            for group in inner.param_groups:
                # megatron-core leaves `wd_mult` to its scheduler. Without one, norms and biases would be decayed.
                group["weight_decay"] = job.optimizer.weight_decay * group["wd_mult"]
                group["fused"] = True
            allocate_adam_state(inner.optimizer, inner.get_parameters())

    def _build(self, job: Job) -> dict[bool, compat.MegatronOptimizer]:
        """Have megatron-core build its optimizers over the chunks' parameters."""
        settings = job.optimizer
        betas, eps = adamw_arguments(settings)
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=betas[0],
            adam_beta2=betas[1],
            adam_eps=eps,
            weight_decay=settings.weight_decay,
            # This is set for fp16 too. It gives the optimizer fp32 masters, and leaves the loss scale to the engine.
            bf16=self._is_half_precision,
            params_dtype=DTYPES[job.train.precision],
            use_distributed_optimizer=self._is_sharded,
        )
        is_exempt = ParamPredicate("exempt", lambda parameter: not is_decayed(parameter.ndim, settings))
        overrides = {ParamKey(predicate=is_exempt): {"wd_mult": 0.0}}

        parameters = []
        for chunk in self._chunks:
            parameters.extend(chunk.parameters())
        with compat.cuda_type_names(parameters), torch.no_grad():
            chain = get_megatron_optimizer(config, self._chunks, overrides, use_gloo_process_groups=False)

        # The chain has the dense weights' optimizer, and then any for the experts. A stage may need only one of them.
        needed = {compat.is_marked_as_expert(parameter) for parameter in parameters if parameter.requires_grad}
        optimizers = dict(zip((False, True), chain.chained_optimizers, strict=False))
        return {is_for_experts: optimizers[is_for_experts] for is_for_experts in sorted(needed)}

    def zero_grad(self) -> None:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
        for inner in self._inner.values():
            inner.zero_grad()

    @torch.no_grad()
    def step(self, gradient_factor: float) -> None:
        """Apply the gradients times `gradient_factor`.

        This is megatron-core's `step` without its gradient norm, which waits for the device once per tensor unless
        Apex is installed.
        """
        for inner in self._inner.values():
            inner.prepare_grads()
            scale_gradients(inner.get_parameters(), gradient_factor)
            inner.step_with_ready_grads()

    def shard(self, parameter: Tensor, kind: StateKind) -> FlatShard | None:
        """Return this rank's shard of a trained parameter's master, gradient or moment, or None if it has none.

        The shard is a flat view of the live tensor. Its `start` is None without ZeRO, where every rank has all of it.
        """
        inner = self._inner[compat.is_marked_as_expert(parameter)]
        if self._is_sharded:
            owned = compat.owned_range(inner, parameter)
            if owned is None:
                return None
            master = compat.master_shard(inner, parameter)
        else:
            owned = slice(None)
            # An fp32 parameter is its own master.
            master = getattr(parameter, "main_param", parameter)

        if kind == "grad":
            flat = compat.main_gradient(parameter).view(-1)[owned]
        elif kind == "weight":
            flat = master.detach().view(-1)
        else:
            flat = inner.optimizer.state[master][kind].detach().view(-1)
        return FlatShard(flat, owned.start)

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        """Round the masters into the model's weights, and gather the weights from the ranks that own them."""
        if self._is_sharded or self._is_half_precision:
            for inner in self._inner.values():
                compat.copy_masters_to_model(inner)
        if self._is_sharded:
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)
