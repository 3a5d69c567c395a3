"""megatron-core's own GPTModel as a Llama, with its schedules, DDP and optimizer. For the CPU only."""

from xbackend.engines.megatron import compat  # noqa: F401  # isort: skip

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from benchmarks.bare.timing import join, random_tokens, time_updates
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


def _pretend_cuda() -> None:
    """The least that lets it run. Nothing is dropped out, so its generators need not be real."""

    def on_cpu(factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    for name in ("empty", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    vars(torch.cuda).update(current_device=lambda: "cpu", synchronize=lambda: None)
    setattr(Tensor, "cuda", lambda self: self)  # noqa: B010
    kind = Tensor.type
    setattr(Tensor, "type", lambda self, *to: kind(self, *to) if to else "torch.cuda.FloatTensor")  # noqa: B010
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: torch.enable_grad()
    torch.compiler.set_stance("force_eager")  # Its fused functions would be compiled, which gains nothing here.


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    device, sizes, parallel = join(rank_info, platform), job.model.config, job.parallel
    _pretend_cuda()
    parallel_state.initialize_model_parallel(parallel.tp, parallel.pp)
    config = TransformerConfig(
        num_layers=sizes["num_hidden_layers"],
        hidden_size=sizes["hidden_size"],
        ffn_hidden_size=sizes["intermediate_size"],
        num_attention_heads=sizes["num_attention_heads"],
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
        cuda_graph_scope=[],
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        sizes["vocab_size"],
        job.data.seq_len,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
    )
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=job.optimizer.lr, clip_grad=1.0), [wrapped])
    for group in optimizer.param_groups:
        group["fused"] = True  # As Apex's would be.
    positions, batches = torch.arange(job.data.seq_len).expand(job.train.micro_batch_size, -1), random_tokens(job, 0)
    hidden = torch.ones(1, 1, job.data.seq_len, job.data.seq_len, dtype=torch.bool).triu(1)

    def forward(data: Iterator[Tensor], chunk: Any) -> tuple[Tensor, Callable[[Tensor], object]]:
        tokens = next(data)
        return chunk(tokens, positions, hidden, labels=tokens), lambda losses: (losses.mean(), {})

    def update() -> None:
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=batches,
            model=wrapped,
            num_microbatches=job.micro_batches,
            seq_length=job.data.seq_len,
            micro_batch_size=job.train.micro_batch_size,
            forward_only=False,
        )
        optimizer.step()

    time_updates(job, platform, output, device, update)
