"""Chat and DPO training have the losses and gradient norms of TRL's SFTTrainer and DPOTrainer."""

import itertools
from pathlib import Path

import pytest

from benchmarks.conversations import MedianWords, generate_rows, write_chat_model, write_rows
from benchmarks.runs import resolve_job
from benchmarks.trl_settings import TRL_WORKER, Batching
from tests.checkpoint.runs import train
from tests.harness import spawn
from tests.jobs import read_metrics, write_job
from tests.trl_wheel import require_trl
from xbackend.job.file import open_job
from xbackend.spec.registry import load_object

UPDATES = 3
GLOBAL_BATCH = 4
SEQ_LEN = 192


def train_with_trl(rank_info, jobs_and_batchings):
    """Inside one rank, since importing TRL takes seconds, train each job and return its updates' metrics."""
    train_job = load_object(TRL_WORKER)
    return [train_job(rank_info, job, "cpu", batching).updates for job, batching in jobs_and_batchings]


def write_task_job(task, **tables):
    """Write ./job.toml, which reads the task's rows in order, and return it resolved."""
    write_job(
        model={"source": str(Path("model").absolute()), "config": None},
        data={"path": str(Path(f"{task}.jsonl").absolute()), "tokenizer": None, "seq_len": SEQ_LEN, "shuffle": False},
        train={"objective": task, "steps": UPDATES, "global_batch_size": GLOBAL_BATCH, "micro_batch_size": 2},
        **tables,
    )
    return resolve_job(open_job("job.toml")).job


def test_the_first_updates_are_those_of_trls_trainers(xb):
    require_trl()
    tokenizer = write_chat_model(Path("model"), layers=2, width=32, mlp_width=64, heads=4, vocabulary=300)
    for task in ("chat", "dpo"):
        rows = generate_rows(task, MedianWords(question=2, answer=4), tokenizer, max_tokens=SEQ_LEN)
        write_rows(Path(f"{task}.jsonl"), itertools.islice(rows, UPDATES * GLOBAL_BATCH))

    cases = {
        "sft": ("chat", {}, Batching(micro_batch_size=2)),
        "dpo": ("dpo", {"dpo": {"beta": 0.3}}, Batching(micro_batch_size=2)),
        # TRL's SFT term is a mean over a micro-batch's tokens, and so changes with the micro-batch.
        "dpo-and-sft": ("dpo", {"dpo": {"sft_weight": 0.5}}, Batching(micro_batch_size=1)),
    }
    jobs_and_batchings = []
    for name, (task, tables, batching) in cases.items():
        jobs_and_batchings.append((write_task_job(task, **tables), batching))
        train(xb, output=name)
    (trl_runs,) = spawn(1, train_with_trl, jobs_and_batchings)

    for name, trl_updates in zip(cases, trl_runs, strict=True):
        assert len(trl_updates) == UPDATES
        for ours, theirs in zip(read_metrics(name), trl_updates, strict=True):
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5), (name, ours["step"])
            assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-5), (name, ours["step"])
