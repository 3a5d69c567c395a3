"""One rank of transformers' Trainer on a job file, with its own defaults: SDPA, fused AdamW and torch's DDP."""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from xbackend.data.indexed import open_tokens
from xbackend.job.file import open_job
from xbackend.spec.registry import backend_spec


def main(path: str, platform: str, output: str) -> None:
    file = open_job(path)
    job, seq_len = file.job, file.job.data.seq_len
    # Never started: it only waits for the device, reads its memory and shuts down the way our own run does.
    gauge = backend_spec(platform).load(job.backend)
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            gauge.synchronize()
            ends.append(time.perf_counter())

    tokens = torch.tensor(open_tokens(file.path("tokens"))[:-1].astype("int64")).view(-1, seq_len)
    samples: Any = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = TrainingArguments(
        output,
        use_cpu=platform == "cpu",
        ddp_backend=gauge.collectives,
        ddp_find_unused_parameters=False,
        max_steps=job.train.steps or 0,
        per_device_train_batch_size=job.train.micro_batch_size,
        gradient_accumulation_steps=job.micro_batches,
        bf16=job.train.precision == "bf16",
        learning_rate=job.optimizer.lr,
        weight_decay=job.optimizer.weight_decay,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = LlamaForCausalLM(LlamaConfig(**job.model.config, use_cache=False))
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Clock()])
    assert arguments.world_size == job.world_size
    ends.append(time.perf_counter())
    trainer.train()
    peak = torch.tensor([gauge.memory().peak_bytes], device=arguments.device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        lines = [{"step_seconds": b - a, "peak_memory_bytes": int(peak)} for a, b in itertools.pairwise(ends)]
        (Path(output) / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    gauge.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
