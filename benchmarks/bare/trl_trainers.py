"""A baseline that trains a chat or a DPO job with TRL's SFTTrainer or DPOTrainer, on one device.

TRL gets the job's model, rows, precision, recompute, optimizer and global batch. How it divides the rows into
micro-batches is a separate choice, the `Batching`. The job's paths must be absolute.
"""

import importlib
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from transformers import PrinterCallback, TrainerCallback

from benchmarks.trl_settings import TRL_PACKAGES, Batching
from benchmarks.untyped import StockObject, transformers
from xbackend.job.schema import Job
from xbackend.ranks import RankInfo
from xbackend.spec.registry import backend_spec

sys.path.append(str(TRL_PACKAGES))
datasets: StockObject = importlib.import_module("datasets")
trl: StockObject = importlib.import_module("trl")
_SFTTrainer: StockObject = trl.SFTTrainer
_DPOTrainer: StockObject = trl.DPOTrainer


@dataclass(frozen=True)
class TrlRun:
    """What one epoch under TRL took, and what it logged."""

    #: The time of the updates, and of the reference's pass if that comes before them. Loading and tokenizing are not in
    #: it.
    seconds: float
    peak_bytes: int
    #: TRL's metrics for each update.
    updates: list[dict[str, float]]


class _Stopwatch(TrainerCallback):
    """Adds up the time between each `start` and `stop`. As a callback, it times the training loop."""

    def __init__(self, job: Job, platform: str) -> None:
        # The backend is never started, so none of xbackend's tuning applies. It only synchronizes and reads memory.
        self.backend = backend_spec(platform).load(job.backend)
        self.seconds = 0.0
        self._started = 0.0

    def start(self) -> None:
        self.backend.synchronize()
        self._started = time.perf_counter()

    def stop(self) -> None:
        self.backend.synchronize()
        self.seconds += time.perf_counter() - self._started

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.start()

    def on_epoch_end(self, *args: object, **kwargs: object) -> None:
        self.stop()


def run(rank_info: RankInfo, job: Job, platform: str, batching: Batching) -> TrlRun:
    """Train for one epoch over the job's rows."""
    # TRL's trainers report their use to the hub, unless this is set.
    os.environ["CI"] = "1"
    # Trainer would spread the model over every GPU that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # With this variable of our launcher, accelerate would wait for a process group.
    os.environ.pop("LOCAL_RANK", None)
    # accelerate imports DeepSpeed wherever it is installed, which would count towards TRL's memory.
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    os.environ["TQDM_DISABLE"] = "1"
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()

    stopwatch = _Stopwatch(job, platform)
    with tempfile.TemporaryDirectory() as output:
        arguments = _make_common_arguments(job, platform, batching, output)
        if job.train.objective == "dpo":
            trainer = _build_dpo_trainer(job, batching, arguments, stopwatch)
        else:
            trainer = _build_sft_trainer(job, batching, arguments)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(stopwatch)
        trainer.train()

    updates = [line for line in trainer.state.log_history if "loss" in line]
    return TrlRun(seconds=stopwatch.seconds, peak_bytes=stopwatch.backend.memory().peak_bytes, updates=updates)


def _make_common_arguments(job: Job, platform: str, batching: Batching, output: str) -> dict[str, object]:
    """Return the arguments that SFTConfig and DPOConfig share."""
    optimizer = job.optimizer
    assert optimizer.betas is not None
    beta1, beta2 = optimizer.betas

    sampling = batching.sampling
    if sampling == "random" and not job.data.shuffle:
        sampling = "sequential"

    return {
        "output_dir": output,
        "use_cpu": platform == "cpu",
        "model_init_kwargs": {"dtype": "float32"},
        # TRL turns both of these on by default.
        "bf16": job.train.precision == "bf16",
        "activation_checkpointing": job.memory.recompute == "full",
        "max_length": job.data.seq_len,
        "num_train_epochs": 1,
        "per_device_train_batch_size": batching.micro_batch_size,
        "gradient_accumulation_steps": job.global_batch_size // batching.micro_batch_size,
        "train_sampling_strategy": sampling,
        "optim": "adamw_torch_fused",
        "learning_rate": optimizer.lr,
        "lr_scheduler_type": "constant",
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_epsilon": optimizer.eps,
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.clip_grad_norm,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _read_rows(job: Job) -> StockObject:
    assert job.data.path is not None
    (entry,) = job.data.path
    lines = Path(entry.path).read_text().splitlines()
    return datasets.Dataset.from_list([json.loads(line) for line in lines])


def _build_sft_trainer(job: Job, batching: Batching, arguments: dict[str, object]) -> StockObject:
    config = trl.SFTConfig(
        **arguments, assistant_only_loss=True, padding_free=batching.padding_free, packing=batching.packing
    )
    if batching.padding_free:
        config.max_length = None  # TRL cannot cut rows in this mode, and refuses a limit.

    rows = _read_rows(job)
    trainer = _SFTTrainer(job.model.source, args=config, train_dataset=rows)
    if batching.packing:
        # A sample is now a pack. An update gets as many packs as hold a global batch of conversations, on average.
        packs_per_update = job.global_batch_size * len(trainer.train_dataset) / len(rows)
        config.gradient_accumulation_steps = math.ceil(packs_per_update / batching.micro_batch_size)
    return trainer


def _build_dpo_trainer(
    job: Job, batching: Batching, arguments: dict[str, object], stopwatch: _Stopwatch
) -> StockObject:
    weight_by_loss = {"sigmoid": 1.0}
    if job.dpo.sft_weight:
        weight_by_loss["sft"] = job.dpo.sft_weight
    config = trl.DPOConfig(
        **arguments,
        beta=job.dpo.beta,
        loss_type=list(weight_by_loss),
        loss_weights=list(weight_by_loss.values()),
        precompute_ref_log_probs=batching.precompute_reference,
    )

    class TimedTrainer(_DPOTrainer):  # type: ignore[misc]
        """TRL 1.21 precomputes the reference in its constructor, so that no callback can time it."""

        def _precompute_ref_logps(self, *args: object) -> StockObject:
            stopwatch.start()
            rows = super()._precompute_ref_logps(*args)
            stopwatch.stop()
            return rows

    trainer = TimedTrainer(job.model.source, args=config, train_dataset=_read_rows(job))
    if batching.uses_lengths:
        _add_pair_lengths(trainer)
    return trainer


def _add_pair_lengths(trainer: StockObject) -> None:
    """Add the column that Trainer's samplers sort by. They cannot find the length of a pair by themselves."""
    lengths = []
    for pair in trainer.train_dataset:
        longer_answer = max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))
        lengths.append(len(pair["prompt_ids"]) + longer_answer)
    trainer.train_dataset = trainer.train_dataset.add_column("length", lengths)
    trainer.args.remove_unused_columns = False
