"""A baseline that trains the stock Llama under DeepSpeed's ZeRO, with torch's fused AdamW and no compiled operators."""

# This module must come first, since it prepares DeepSpeed's import.
from xbackend.engines.deepspeed import compat  # noqa: F401  # isort: skip

import collections
from pathlib import Path

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.bare.timing import MAX_GRADIENT_NORM, generate_random_tokens, join_process_group, time_updates
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    """Train the job on one rank, and write the time of each update to the folder `output`."""
    device = join_process_group(rank_info, platform)
    # With no operator marked as compatible, DeepSpeed compiles none.
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    # Otherwise DeepSpeed runs numactl for every layer, which would slow the baseline unfairly.
    deepspeed.get_accelerator().device_count = lambda: 1

    config = {
        "train_micro_batch_size_per_gpu": job.train.micro_batch_size,
        "gradient_accumulation_steps": job.micro_batches,
        "gradient_clipping": MAX_GRADIENT_NORM,
        "zero_optimization": {"stage": job.parallel.zero},
    }
    model = LlamaForCausalLM(LlamaConfig(**job.model.config, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), job.optimizer.lr, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    batches = generate_random_tokens(job, seed=rank_info.rank)

    def update() -> None:
        for _ in range(job.micro_batches):
            tokens = next(batches).to(device)
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()

    time_updates(update, job=job, platform=platform, device=device, output=output)
