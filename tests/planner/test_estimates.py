"""The estimates, beside real runs, stock models and the published formulas."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.planner_memory import CASES, error_of
from tests.jobs import exhaustive
from tests.planner.jobs import FIXED, GIB, example, llama_7b

ALWAYS = ("llama 2 engine=megatron pp=2", "llama 2 engine=deepspeed zero=3", "llama 2 engine=mesh zero=3")


@pytest.mark.parametrize("case", [case if case.startswith(ALWAYS) else exhaustive(case) for case in CASES])
def test_peak_tensor_memory_is_that_of_a_real_run(case):
    assert abs(error_of(case)[0]) <= 0.1


def test_state_and_flops_are_those_of_the_stock_model(plan):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3))
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 2048, dtype=torch.long)).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # The stock model multiplies the masked half of the scores too.
    flops = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    (found,) = plan(llama_7b(), *FIXED, "model.config.num_hidden_layers=3", "ema.decay=0.9")["candidates"]
    assert found["mfu"] * 312e12 * found["step_seconds"] == pytest.approx(2 * flops, rel=1e-3)
    per_weight = {"weights": 2, "gradients": 4, "optimizer": 12 / 8, "ema": 4 / 8}
    for name, size in per_weight.items():
        assert found["stages"][0][name] == pytest.approx(size * model.num_parameters(), rel=1e-4)


def test_a_pipeline_has_the_bubble_and_the_activations_of_1f1b(plan):
    def estimate(*settings):
        return plan(llama_7b(), *FIXED, "parallel.pp=4", "--devices", 4, *settings)["candidates"][0]

    few, many = estimate("train.global_batch_size=4"), estimate("train.global_batch_size=64")
    few_seconds, many_seconds = (c["step_seconds"] - c["seconds"]["optimizer"] for c in (few, many))
    assert many_seconds / few_seconds == pytest.approx((64 + 3) / (4 + 3), rel=0.06)
    held = [stage["activations"] for stage in many["stages"]]
    assert held[0] - held[1] == pytest.approx(held[1] - held[2], rel=0.05) and held[1] > held[2]
    assert estimate("train.global_batch_size=4", "parallel.virtual_stages=4")["step_seconds"] < few["step_seconds"]


def test_collectives_follow_the_topology(plan):
    def seconds(hardware, tp, *settings):
        found = plan(llama_7b(), *FIXED, f"parallel.tp={tp}", "--hardware", hardware, *settings)["candidates"][0]
        return found["seconds"]["tensor_parallel"] / (16 / found["dp"])

    # Behind a switch a larger group sends more. In a full mesh it has more links to send on.
    assert seconds("a100-80gb", 8) > seconds("a100-80gb", 2)
    assert seconds("ascend-910b2", 8) < seconds("ascend-910b2", 2) / 2
    assert seconds("a100-80gb", 8, "--devices", 2, "cluster.nodes=4") > 3 * seconds("a100-80gb", 8)


def test_hccls_buffers_count_once_per_group(plan):
    def beyond_slack(*settings):
        stage = plan(llama_7b(), *FIXED, "--hardware", "ascend-910b2", *settings)["candidates"][0]["stages"][0]
        tensors = sum(size for name, size in stage.items() if name not in ("overhead", "validation"))
        return (stage["overhead"] - 0.04 * tensors) / 2**20

    assert beyond_slack("parallel.tp=2") - beyond_slack() == pytest.approx(400, abs=1)


def test_an_estimate_names_its_parts_and_its_attention_and_flags_bf16_on_v100(xb, plan):
    """Field report: a fine-tune that was documented at 16 GB ran out of memory inside attention, on a 32 GB V100."""
    job = (example("cogvideox_t2v"), *FIXED, "memory.recompute=full", "lora.rank=128", "--hardware", "v100-32gb")
    small = ("model.source=cogvideox-2b", "model.init=random", "data.sizes=720x480", "data.frames=49", "--devices", 1)
    in_bf16, in_fp16 = (plan(*job, *small, f"train.precision={name}") for name in ("bf16", "fp16"))
    assert "v100-32gb has no bf16" in in_bf16["warnings"][0] and "quadratic" in in_bf16["assumptions"][0]
    assert "v100-32gb" in in_fp16["assumptions"][0] and "memory-efficient attention" in in_fp16["assumptions"][0]
    (failing,), (working,) = in_bf16["candidates"], in_fp16["candidates"]
    assert working["fits"] and not failing["fits"]
    # 30 heads of 17,776 tokens each way.
    assert failing["stages"][0]["activations"] > 30 * 17_776**2 * 2
    assert all(working["stages"][0][part] > 0 for part in ("weights", "optimizer", "activations", "validation"))


def test_a_plan_counts_frames_and_tokens_and_more_replicas_leave_activations_alone(plan):
    """Field report: 16 "frames" were latent ones, and ran out of memory on 40 A100s as on 8."""
    job = (example("pyramid_flow"), *FIXED, "data.frames=121", "train.global_batch_size=80", "--hardware", "a100-80gb")
    one, five = (plan(*job, "--devices", 8, f"cluster.nodes={nodes}") for nodes in (1, 5))
    assert "121 frames, 16 latent frames" in one["assumptions"][1] and " tokens" in one["assumptions"][1]
    on_8, on_40 = (found["candidates"][0]["stages"][0] for found in (one, five))
    assert on_40["activations"] == on_8["activations"] > GIB
    assert on_40["optimizer"] == pytest.approx(on_8["optimizer"] / 5)
