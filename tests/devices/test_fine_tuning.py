"""Conversations, preference pairs and separated documents train on each simulated device as they do on the CPU."""

import itertools

import pytest

from tests.devices.test_language import TOLERANCES, write_llama
from tests.jobs import column

_ROWS = {"seq_len": 96, "chat_template": "chatml"}
#: The tables of each kind of job. The built-in data has rows of uneven length, and documents of about 130 tokens.
JOBS = {
    "chat": {"data": _ROWS, "train": {"objective": "chat"}},
    "dpo": {"data": _ROWS, "train": {"objective": "dpo"}, "dpo": {"sft_weight": 0.1}},
    "packed": {"data": _ROWS | {"seq_len": 192, "packing": True}, "train": {"objective": "chat"}},
    "documents": {
        "data": {"seq_len": 160, "reset_attention_mask": True, "reset_position_ids": True, "eod_mask_loss": True}
    },
}
#: Between them, these have every engine, TP, PP, CP, ZeRO, LoRA and both kinds of recompute.
TASK_LAYOUTS = (
    "megatron-tp",
    "megatron-pp",
    "megatron-cp",
    "megatron-lora-swapped",
    "deepspeed-zero2-offload",
    "deepspeed-lora-zero3",
    "mesh-zero3",
    "mesh-tp",
)
PLATFORMS = ("cuda", "ascend")
IN_MAKE_TEST = ("dpo", "cuda", "megatron-cp", "bf16")


def cases():
    """Yield both tasks in each of `TASK_LAYOUTS`, and the other jobs under CP, as pytest parameters."""
    tasks = itertools.product(("chat", "dpo"), PLATFORMS, TASK_LAYOUTS, TOLERANCES)
    others = itertools.product(("packed", "documents"), PLATFORMS, ["megatron-cp"], ["bf16"])
    for case in itertools.chain(tasks, others):
        marks = () if case == IN_MAKE_TEST else pytest.mark.exhaustive
        yield pytest.param(*case, marks=marks)


def write_job_of_kind(kind, layout, precision):
    """Write one of `JOBS`, with several micro-batches of two samples in each update."""
    tables = dict(JOBS[kind])
    tables["train"] = tables.get("train", {}) | {"micro_batch_size": 2, "global_batch_size": 8, "steps": 3}
    return write_llama(layout, precision, **tables)


def assert_run_follows_the_cpu(precision):
    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=TOLERANCES[precision])
    assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=4 * TOLERANCES[precision])


@pytest.mark.parametrize(("kind", "platform", "layout", "precision"), list(cases()))
def test_a_run_has_the_cpus_losses_and_gradient_norms(xb, simulated, kind, platform, layout, precision):
    job = write_job_of_kind(kind, layout, precision)
    on_cpu = xb("train", job, "--platform", "cpu", "--output", "cpu")
    assert on_cpu.status == 0, on_cpu.err

    simulated(platform).xb("train", job)

    assert_run_follows_the_cpu(precision)


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("kind", ["chat", "dpo"])
def test_a_run_resumes_on_another_engine(xb, simulated, kind, platform):
    job = write_job_of_kind(kind, "megatron-zero1", "fp32")
    assert xb("train", job, "--platform", "cpu", "--output", "cpu").status == 0

    machine = simulated(platform)
    machine.xb("train", job, "--set", "train.steps=2")
    resumed = machine.xb("train", job, "--set", "parallel.engine=mesh")

    assert "step 2/" not in resumed.stdout + resumed.stderr
    assert_run_follows_the_cpu("fp32")
