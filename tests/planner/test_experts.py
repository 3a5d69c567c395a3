"""Plans for mixtures of experts: sharded state, active FLOPs, all-to-alls, and the search over `parallel.ep`."""

import numpy as np
import pytest
import torch
import transformers
from xbackend.models.causal.presets import PRESETS

from tests.jobs import exhaustive
from tests.planner.jobs import FIXED, GIB, job_for, llama_7b

LAYERS = 2
EXPERTS = 128
CHOICES = 8
WIDTH = 2048
SEQ_LEN = 2048
A100_BF16_FLOPS = 312e12


def qwen(**changes):
    """Write a job for two layers of Qwen3-30B-A3B on eight A100s."""
    return job_for({"source": "qwen3-30b-a3b", "config": {"num_hidden_layers": LAYERS}}, **changes)


def fixed_except(*keys):
    return [setting for setting in FIXED if setting.partition("=")[0] not in keys]


@pytest.fixture(scope="module")
def stock_counts():
    """Count the stock model's parameters: those of the routed experts, and all the others."""
    config = transformers.AutoConfig.for_model(**{**PRESETS["qwen3-30b-a3b"], "num_hidden_layers": LAYERS})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    return experts, model.num_parameters() - experts


def test_a_rank_holds_its_share_of_the_experts_in_every_engine_and_zero_stage(plan, stock_counts):
    experts, dense = stock_counts
    settings = fixed_except("parallel.engine", "parallel.zero")
    layouts = plan(qwen(), *settings, "--all")["candidates"]
    assert {layout["ep"] for layout in layouts if layout["engine"] != "deepspeed"} == {1, 2, 4, 8}
    assert {layout["ep"] for layout in layouts if layout["engine"] == "deepspeed"} == {1}

    for layout in layouts:
        (stage,) = layout["stages"]
        held = dense + experts / layout["ep"]
        # ZeRO shards every weight's state over all the ranks that have it, so that no state exists twice.
        updated = (dense + experts) / 8 if layout["zero"] else held
        if layout["engine"] == "mesh":
            # The weights that it stores are the fp32 masters.
            assert stage["weights"] == pytest.approx(4 * updated, rel=1e-4)
            assert stage["optimizer"] == pytest.approx(8 * updated, rel=1e-4)
        else:
            assert stage["weights"] == pytest.approx(2 * (updated if layout["zero"] == 3 else held), rel=1e-4)
            assert stage["optimizer"] == pytest.approx(12 * updated, rel=1e-4)


def test_tensor_parallel_ranks_shard_the_state_of_the_experts(first_layout, stock_counts):
    experts, dense = stock_counts
    layout = first_layout(qwen(), *FIXED, "parallel.tp=4", "parallel.ep=2")
    (stage,) = layout["stages"]
    assert stage["weights"] == pytest.approx(2 * (dense / 4 + experts / 2), rel=0.01)
    assert stage["optimizer"] == pytest.approx(12 * (dense + experts) / 8, rel=0.01)


def test_only_the_chosen_experts_count_as_work(plan, stock_counts):
    experts, dense = stock_counts
    embedding = 151936 * WIDTH
    active = dense - embedding + experts * CHOICES / EXPERTS
    causal_attention = LAYERS * SEQ_LEN * 32 * 128
    flops_per_sample = 6 * (active + causal_attention) * SEQ_LEN

    for layout in plan(qwen(), *FIXED, "--all")["candidates"]:
        # Each of the 8 ranks takes 2 samples.
        flops_per_rank = layout["mfu"] * A100_BF16_FLOPS * layout["step_seconds"]
        assert flops_per_rank == pytest.approx(2 * flops_per_sample, rel=1e-3)


def test_the_all_to_alls_carry_each_token_once_to_each_rank_that_has_its_experts(plan):
    choices = np.random.default_rng(0).random((SEQ_LEN, EXPERTS)).argsort(axis=1)[:, :CHOICES]
    # With one device to a node, everything that leaves a rank takes the network.
    report = plan(qwen(), *FIXED, "--devices", 1, "cluster.nodes=8", "--all")
    assert "evenly" in report["assumptions"][2]
    layouts = {layout["ep"]: layout["seconds"] for layout in report["candidates"]}
    assert layouts[1]["expert_parallel"] == 0

    for ep in (2, 8):
        owners = choices // (EXPERTS // ep)
        copies = sum((owners == rank).any(axis=1).sum() for rank in range(1, ep))
        # Two micro-batches go there and back, in both passes of each layer.
        sent_bytes = 2 * 2 * 2 * LAYERS * copies * WIDTH * 2
        waiting = 0.05 * layouts[ep]["compute"]
        assert layouts[ep]["expert_parallel"] - waiting == pytest.approx(sent_bytes / (0.8 * 25e9), rel=0.1)


def test_experts_are_cheaper_to_reach_within_a_node(plan):
    layouts = plan(qwen(), *FIXED, "cluster.nodes=2", "--all")["candidates"]
    seconds = {layout["ep"]: layout["seconds"]["expert_parallel"] for layout in layouts}
    assert seconds[16] > 2 * seconds[8]


def test_a_searched_degree_gets_the_estimate_of_that_degree_alone(plan):
    searched = {layout["ep"]: layout for layout in plan(qwen(), *FIXED, "--all")["candidates"]}
    (stated,) = plan(qwen(), *FIXED, "parallel.ep=4")["candidates"]
    assert stated["stages"] == searched[4]["stages"]
    assert stated["seconds"] == pytest.approx(searched[4]["seconds"], rel=1e-3)


def test_auto_spreads_experts_that_one_device_cannot_hold(xb):
    job = job_for({"source": "qwen3-30b-a3b", "config": {"num_hidden_layers": 24}})
    assert "not expected to fit" in xb("check", job).out

    result = xb("render", job, "--platform", "cuda", "--set", "parallel.ep=auto")
    assert result.status == 0, result.err
    assert "--set parallel.ep=" in result.err
    assert "--set parallel.ep=1 " not in result.err


def test_a_dense_model_is_not_told_about_experts(xb):
    report = xb("plan", llama_7b(), *(word for setting in FIXED for word in ("--set", setting))).out
    assert "The job fixes parallel.engine" in report
    assert "parallel.ep" not in report
    assert " ep " not in report


@pytest.mark.parametrize(
    ("preset", "nodes", "batch"), [exhaustive("qwen3-30b-a3b", 2, 256), exhaustive("deepseek-v3", 128, 4096)]
)
def test_published_models_are_placed(first_layout, preset, nodes, batch):
    job = job_for({"source": preset}, train={"global_batch_size": batch}, cluster={"nodes": nodes})
    layout = first_layout(job, "--hardware", "h100-80gb", "data.seq_len=4096")
    assert layout["fits"]
    assert layout["peak_memory_bytes"] < 80 * GIB
    assert layout["dp"] * layout["tp"] * layout["pp"] * layout["cp"] == 8 * nodes
    assert layout["dp"] % layout["ep"] == 0
