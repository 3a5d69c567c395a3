"""The planner's estimates, compared with real runs, stock models and the published formulas."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.planner_memory import CASES, compare_peak_memory
from tests.jobs import exhaustive
from tests.planner.jobs import FIXED, GIB, example, llama_7b

#: The default suite has one case for each engine, and one with experts. The other cases are exhaustive.
DEFAULT_CASES = (
    "llama 2 engine=megatron pp=2",
    "llama 2 engine=deepspeed zero=3",
    "llama 2 engine=mesh zero=3",
    "qwen3_moe 2 engine=mesh ep=2 zero=0",
)
A100_BF16_FLOPS = 312e12


def mark_unless_default(case):
    return case if case.startswith(DEFAULT_CASES) else exhaustive(case)


@pytest.mark.parametrize("case", [mark_unless_default(case) for case in CASES])
def test_peak_tensor_memory_matches_a_real_run(case):
    assert abs(compare_peak_memory(case).error) <= 0.1


def test_state_bytes_and_flops_match_the_transformers_model(plan):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3))
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 2048, dtype=torch.long)).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # The stock model multiplies the masked half of the scores too.
    flops_per_sample = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2

    (layout,) = plan(llama_7b(), *FIXED, "model.config.num_hidden_layers=3", "ema.decay=0.9")["candidates"]

    # Each of the 8 ranks takes 2 samples, and holds an eighth of the optimizer and of the moving average.
    flops_per_rank = layout["mfu"] * A100_BF16_FLOPS * layout["step_seconds"]
    assert flops_per_rank == pytest.approx(2 * flops_per_sample, rel=1e-3)
    bytes_per_weight = {"weights": 2, "gradients": 4, "optimizer": 12 / 8, "ema": 4 / 8}
    for part, size in bytes_per_weight.items():
        assert layout["stages"][0][part] == pytest.approx(size * model.num_parameters(), rel=1e-4)


def test_a_pipeline_has_the_bubble_and_the_activations_of_1f1b(first_layout):
    def on_four_stages(*settings):
        return first_layout(llama_7b(), *FIXED, "parallel.pp=4", "--devices", 4, *settings)

    def seconds_in_passes(layout):
        return layout["step_seconds"] - layout["seconds"]["optimizer"]

    few = on_four_stages("train.global_batch_size=4")
    many = on_four_stages("train.global_batch_size=64")
    interleaved = on_four_stages("train.global_batch_size=4", "parallel.virtual_stages=4")

    # The bubble is as long as three micro-batches.
    assert seconds_in_passes(many) / seconds_in_passes(few) == pytest.approx((64 + 3) / (4 + 3), rel=0.06)
    assert interleaved["step_seconds"] < few["step_seconds"]

    # Each stage has one micro-batch fewer in flight than the stage before it.
    first, second, third, _ = (stage["activations"] for stage in many["stages"])
    assert first - second == pytest.approx(second - third, rel=0.05)
    assert second > third


def test_collectives_follow_the_topology(first_layout):
    def seconds_per_sample(hardware, tp, *settings):
        layout = first_layout(llama_7b(), *FIXED, f"parallel.tp={tp}", "--hardware", hardware, *settings)
        samples_per_replica = 16 / layout["dp"]
        return layout["seconds"]["tensor_parallel"] / samples_per_replica

    # Behind a switch a larger group sends more. In a full mesh it has more links to send on.
    within_a_node = seconds_per_sample("a100-80gb", 8)
    assert within_a_node > seconds_per_sample("a100-80gb", 2)
    assert seconds_per_sample("ascend-910b2", 8) < seconds_per_sample("ascend-910b2", 2) / 2

    across_nodes = seconds_per_sample("a100-80gb", 8, "--devices", 2, "cluster.nodes=4")
    assert across_nodes > 3 * within_a_node


def test_hccls_buffers_count_once_per_group(first_layout):
    def mib_beyond_allocator_slack(*settings):
        stage = first_layout(llama_7b(), *FIXED, "--hardware", "ascend-910b2", *settings)["stages"][0]
        tensor_bytes = sum(size for part, size in stage.items() if part not in ("overhead", "validation"))
        return (stage["overhead"] - 0.04 * tensor_bytes) / 2**20

    one_more_group = mib_beyond_allocator_slack("parallel.tp=2") - mib_beyond_allocator_slack()
    assert one_more_group == pytest.approx(400, abs=1)


def test_bf16_on_a_v100_is_planned_with_unfused_attention(plan):
    """A V100 has no fused attention in bf16, so a fine-tune that fits in fp16 runs out of memory in bf16."""
    job = (example("cogvideox_t2v"), *FIXED, "memory.recompute=full", "lora.rank=128", "--hardware", "v100-32gb")
    small = ("model.source=cogvideox-2b", "model.init=random", "data.sizes=720x480", "data.frames=49", "--devices", 1)
    in_bf16 = plan(*job, *small, "train.precision=bf16")
    in_fp16 = plan(*job, *small, "train.precision=fp16")

    assert "v100-32gb has no bf16" in in_bf16["warnings"][0]
    assert "quadratic" in in_bf16["assumptions"][0]
    (bf16_layout,) = in_bf16["candidates"]
    assert not bf16_layout["fits"]
    # The scores alone are 30 heads of 17,776 by 17,776 tokens, at 2 bytes each.
    assert bf16_layout["stages"][0]["activations"] > 30 * 17_776**2 * 2

    assert "v100-32gb" in in_fp16["assumptions"][0]
    assert "memory-efficient attention" in in_fp16["assumptions"][0]
    (fp16_layout,) = in_fp16["candidates"]
    assert fp16_layout["fits"]
    for part in ("weights", "optimizer", "activations", "validation"):
        assert fp16_layout["stages"][0][part] > 0


def test_more_replicas_do_not_reduce_a_video_jobs_activations(plan):
    """The plan tells frames from latent frames, and adding nodes shards the optimizer but not the activations."""
    job = (example("pyramid_flow"), *FIXED, "data.frames=121", "train.global_batch_size=80", "--hardware", "a100-80gb")
    one_node = plan(*job, "--devices", 8, "cluster.nodes=1")
    five_nodes = plan(*job, "--devices", 8, "cluster.nodes=5")

    assert "121 frames, 16 latent frames" in one_node["assumptions"][1]
    assert " tokens" in one_node["assumptions"][1]

    on_8_devices = one_node["candidates"][0]["stages"][0]
    on_40_devices = five_nodes["candidates"][0]["stages"][0]
    assert on_40_devices["activations"] == on_8_devices["activations"] > GIB
    assert on_40_devices["optimizer"] == pytest.approx(on_8_devices["optimizer"] / 5)


def test_tf32_speeds_up_fp32_where_the_device_has_it(first_layout):
    def compute_seconds(*settings):
        job = llama_7b(model={"config": {"num_hidden_layers": 2}}, train={"precision": "fp32"})
        return first_layout(job, *FIXED, *settings)["seconds"]["compute"]

    assert compute_seconds("backend.tf32=true") < compute_seconds() / 4
    on_v100 = ("--hardware", "v100-32gb")
    assert compute_seconds("backend.tf32=true", *on_v100) == compute_seconds(*on_v100)


def test_context_parallelism_pays_for_the_heads_that_it_pads_and_repeats(first_layout):
    width = 768
    head_size = 128
    seq_len = 65536

    def on_eight_ranks(*, heads, kv_heads):
        config = {
            "hidden_size": width,
            "head_dim": head_size,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "num_hidden_layers": 2,
        }
        job = llama_7b(model={"config": config}, data={"seq_len": seq_len})
        return first_layout(job, *FIXED, "parallel.cp=8")

    def useful_multiplications_per_token(*, heads, kv_heads):
        mlp = width * 3 * 11008
        projections = width * 2 * head_size * (heads + kv_heads)
        causal_attention = seq_len * head_size * heads
        output_head = width * 32000
        return 2 * (mlp + projections + causal_attention) + output_head

    # Each rank attends with one entire head in both models, so they take as long.
    padded = on_eight_ranks(heads=2, kv_heads=1)
    unpadded = on_eight_ranks(heads=8, kv_heads=8)
    assert padded["step_seconds"] == pytest.approx(unpadded["step_seconds"], rel=0.1)

    # MFU does not count the padding as work.
    counted_work_ratio = (padded["mfu"] * padded["step_seconds"]) / (unpadded["mfu"] * unpadded["step_seconds"])
    padded_work = useful_multiplications_per_token(heads=2, kv_heads=1)
    unpadded_work = useful_multiplications_per_token(heads=8, kv_heads=8)
    assert counted_work_ratio == pytest.approx(padded_work / unpadded_work, rel=0.02)
