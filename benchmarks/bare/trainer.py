"""A baseline that trains a language model with transformers' Trainer and its defaults: SDPA, fused AdamW and DDP."""

import itertools
from pathlib import Path

import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.bare.timing import UpdateClock, generate_random_tokens, join_process_group
from benchmarks.untyped import StockObject
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo


class _TickAfterUpdate(TrainerCallback):
    def __init__(self, clock: UpdateClock) -> None:
        self._clock = clock

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._clock.tick()


def run(rank_info: RankInfo, job: Job, platform: str, output: Path, experts_implementation: str | None = None) -> None:
    """Train the job on one rank, and write the time of each update to the folder `output`.

    The model is a Llama, unless the job's config names a `model_type`.
    """
    device = join_process_group(rank_info, platform)
    clock = UpdateClock(job, platform)
    steps = job.train.steps or 0

    endless_rows = itertools.chain.from_iterable(generate_random_tokens(job, seed=0))
    rows = itertools.islice(endless_rows, steps * job.global_batch_size)
    samples: StockObject = [{"input_ids": row, "labels": row} for row in rows]

    arguments = TrainingArguments(
        str(output),
        use_cpu=platform == "cpu",
        ddp_backend=dist.get_backend(),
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

    settings: StockObject = {"model_type": "llama", "use_cache": False} | job.model.config
    config = AutoConfig.for_model(**settings)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[_TickAfterUpdate(clock)])
    trainer.remove_callback(PrinterCallback)
    assert arguments.world_size == job.world_size

    clock.tick()
    trainer.train()
    clock.finish(output, device)
