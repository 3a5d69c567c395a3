"""transformers' Trainer with its own defaults: SDPA, fused AdamW and torch's DDP."""

import itertools
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.bare.timing import Clock, join, random_tokens
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


def run(rank_info: RankInfo, job: Job, platform: str, output: Path) -> None:
    device, clock, steps = join(rank_info, platform), Clock(job, platform), job.train.steps or 0

    class Ticking(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick()

    rows = itertools.islice(itertools.chain.from_iterable(random_tokens(job, 0)), steps * job.global_batch_size)
    samples: Any = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(
        str(output),
        use_cpu=platform == "cpu",
        ddp_backend=clock.gauge.collectives,
        ddp_find_unused_parameters=False,
        max_steps=steps,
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
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Ticking()])
    trainer.remove_callback(type(trainer.callback_handler.callbacks[-1]))  # It prints a summary.
    assert arguments.world_size == job.world_size
    clock.tick()
    trainer.train()
    clock.write(output, device)
