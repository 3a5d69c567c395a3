"""Mixtures of experts train on each simulated device as they do on one CPU rank."""

from pathlib import Path

import pytest

from tests.devices.test_language import TOLERANCES
from tests.experts.models import CHOSEN_WEIGHT, DEEPSEEK, EXPERTS, GPT_OSS, QWEN
from tests.jobs import LORA, column, exhaustive, write_job

#: The tables of each job, which has two devices.
JOBS = {
    "qwen-megatron-ep": {"model": QWEN, "parallel": {"engine": "megatron", "ep": 2}},
    "qwen-mesh-ep-lora": {"model": QWEN, "parallel": {"engine": "mesh", "ep": 2}, "lora": LORA},
    "qwen-deepspeed-zero3": {"model": QWEN, "parallel": {"engine": "deepspeed", "zero": 3}},
    # The ranks do not divide the heads, so one of them has a sink of padding.
    "gpt-oss-cp": {
        "model": GPT_OSS | {"num_attention_heads": 3, "num_key_value_heads": 1},
        "parallel": {"engine": "megatron", "cp": 2},
        "memory": {"recompute": "selective"},
    },
    "deepseek-mesh-ep": {
        # DeepSeek's config has no balancing coefficient, and a job may not give it one.
        "model": {key: value for key, value in DEEPSEEK.items() if key != "router_aux_loss_coef"},
        "parallel": {"engine": "mesh", "ep": 2},
        "moe": {"balance_weight": 1.0, "bias_update_rate": 0.01},
    },
}
COUNT_WAITS = """
from xbackend.launch.workers import run_workers

print(run_workers(2, "tests.devices.inside_expert_parallel:count_waits_of_layers"))
"""


def write_experts_job(name, precision, *, on_one_rank):
    tables = {"moe": CHOSEN_WEIGHT} | JOBS[name]
    config = tables["model"] | {"vocab_size": 259}
    if precision != "fp32":
        # Rounding can send a token to another expert, unless it goes to all of them.
        config["num_experts_per_tok"] = EXPERTS
    if on_one_rank:
        del tables["parallel"]
    tables["model"] = {"config": config}
    tables["train"] = {"precision": precision, "micro_batch_size": 2}
    return write_job(**tables, optimizer={"lr": 1e-3}, cluster={"devices_per_node": 1 if on_one_rank else 2})


@pytest.mark.parametrize(
    ("platform", "name", "precision"),
    [
        ("ascend", "qwen-megatron-ep", "fp32"),
        exhaustive("ascend", "qwen-mesh-ep-lora", "bf16"),
        exhaustive("ascend", "gpt-oss-cp", "fp32"),
        exhaustive("ascend", "deepseek-mesh-ep", "fp32"),
        exhaustive("cuda", "qwen-megatron-ep", "bf16"),
        exhaustive("cuda", "qwen-deepspeed-zero3", "bf16"),
        exhaustive("cuda", "gpt-oss-cp", "bf16"),
        exhaustive("cuda", "deepseek-mesh-ep", "fp32"),
    ],
)
def test_a_run_has_the_losses_and_gradient_norms_of_one_cpu_rank(xb, simulated, platform, name, precision):
    on_cpu = xb("train", write_experts_job(name, precision, on_one_rank=True), "--platform", "cpu", "--output", "cpu")
    assert on_cpu.status == 0, on_cpu.err

    simulated(platform).xb("train", write_experts_job(name, precision, on_one_rank=False))

    for metric, factor in [("loss", 1), ("balance_loss", 1), ("grad_norm", 4)]:
        assert column(metric) == pytest.approx(column(metric, "cpu"), rel=factor * TOLERANCES[precision])


@pytest.mark.exhaustive
def test_the_host_waits_once_for_a_layer_under_expert_parallelism(simulated):
    result = simulated("cuda").run("python", "-c", COUNT_WAITS, path=[Path(__file__).parents[2]])
    waits = {"forward": 1, "backward": 0}
    assert result.stdout == f"{[waits, waits]}\n", result.stderr
