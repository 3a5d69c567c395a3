"""A baseline that trains megatron-core's GPTModel as a Llama, with its schedules, DDP and optimizer, on the CPU."""

# This module must come first, since it prepares megatron-core's import.
from xbackend.engines.megatron import compat  # noqa: F401  # isort: skip

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from benchmarks.bare.timing import MAX_GRADIENT_NORM, generate_random_tokens, join_process_group, time_updates
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


def _redirect_cuda_to_cpu() -> None:
    """Patch torch just enough for megatron-core to run on the CPU."""

    def make_on_cpu(factory: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    for name in ("empty", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(make_on_cpu, getattr(torch, name)))
    vars(torch.cuda).update(current_device=lambda: "cpu", synchronize=lambda: None)

    stock_type = Tensor.type

    def type_as_if_on_cuda(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor | str:
        # megatron-core's optimizer tells its parameters apart by the name of their type.
        if dtype is None:
            return "torch.cuda.FloatTensor"
        return stock_type(tensor, dtype)

    setattr(Tensor, "type", type_as_if_on_cuda)  # noqa: B010
    setattr(Tensor, "cuda", lambda tensor: tensor)  # noqa: B010

    # Nothing is dropped out, so the random generators need not be real.
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: torch.enable_grad()
    # megatron-core's fused functions would be compiled, which gains nothing here.
    torch.compiler.set_stance("force_eager")


def _llama_config(job: Job) -> TransformerConfig:
    sizes = job.model.config
    return TransformerConfig(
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
        tensor_model_parallel_size=job.parallel.tp,
        pipeline_model_parallel_size=job.parallel.pp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
        cuda_graph_scope=[],
    )


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    """Train the job on one rank, and write the time of each update to the folder `output`."""
    device = join_process_group(rank_info, platform)
    _redirect_cuda_to_cpu()
    parallel_state.initialize_model_parallel(job.parallel.tp, job.parallel.pp)

    seq_len = job.data.seq_len
    config = _llama_config(job)
    model = GPTModel(
        config=config,
        transformer_layer_spec=get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=job.model.config["vocab_size"],
        max_sequence_length=seq_len,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
    )
    ddp_model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer_config = OptimizerConfig(lr=job.optimizer.lr, clip_grad=MAX_GRADIENT_NORM)
    optimizer = get_megatron_optimizer(optimizer_config, [ddp_model])
    for group in optimizer.param_groups:
        # On a GPU, megatron-core would take Apex's fused AdamW.
        group["fused"] = True

    batches = generate_random_tokens(job, seed=0)
    positions = torch.arange(seq_len).expand(job.train.micro_batch_size, -1)
    future_mask = torch.ones(1, 1, seq_len, seq_len, dtype=torch.bool).triu(1)

    def mean_loss(token_losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return token_losses.mean(), {}

    def forward_step(data: Iterator[Tensor], stage: nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
        tokens = next(data)
        return stage(tokens, positions, future_mask, labels=tokens), mean_loss

    def update() -> None:
        ddp_model.zero_grad_buffer()
        optimizer.zero_grad()
        run_schedule = get_forward_backward_func()
        run_schedule(
            forward_step_func=forward_step,
            data_iterator=batches,
            model=ddp_model,
            num_microbatches=job.micro_batches,
            seq_length=seq_len,
            micro_batch_size=job.train.micro_batch_size,
            forward_only=False,
        )
        optimizer.step()

    time_updates(update, job=job, platform=platform, device=device, output=output)
