"""DeepSpeed's ZeRO on the stock Llama. It gets torch's fused AdamW, and compiles none of its own operators."""

from xbackend.engines.deepspeed import compat  # isort: skip

import collections
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.bare.timing import join, random_tokens, time_updates
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    device, deepspeed = join(rank_info, platform), vars(compat)["deepspeed"]
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    # Otherwise it runs numactl for every layer, which would flatter us.
    deepspeed.get_accelerator().device_count = lambda: 1
    config = {
        "train_micro_batch_size_per_gpu": job.train.micro_batch_size,
        "gradient_accumulation_steps": job.micro_batches,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": job.parallel.zero},
    }
    model = LlamaForCausalLM(LlamaConfig(**job.model.config, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), job.optimizer.lr, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    batches = random_tokens(job, rank_info.rank)

    def update() -> None:
        for _ in range(job.micro_batches):
            tokens = next(batches).to(device)
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()

    time_updates(job, platform, output, device, update)
