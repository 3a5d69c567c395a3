"""MFU, and `xb train --profile`."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import load_family, spawn, started
from tests.jobs import GLOBAL_BATCH, LORA, SEQ_LEN, column, exhaustive, layout, write_job
from xbackend.data.samples import Sample
from xbackend.training.batches import build_micro_batches
from xbackend.training.chrome_trace import measure_exposed_collectives

MODEL = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
TOKENS = torch.arange(SEQ_LEN).numpy()
SAMPLE = Sample({"tokens": TOKENS, "labels": TOKENS}, seed=0)


def _count_flops_on_rank(rank_info, job):
    with started(rank_info, job, MODEL) as (family, _, engine):
        engine.backward(build_micro_batches(job, family, [SAMPLE] * GLOBAL_BATCH, engine.dp_rank, 1))
        return float(engine.flops)


def count_flops(job):
    """Return the arithmetic that the engine counts for one update of the job, over all ranks."""
    return spawn(job.world_size, _count_flops_on_rank, job)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "pp": 2, "recompute": "full"},
        {"engine": "deepspeed", "dp": 2, "zero": 3},
        exhaustive({"cp": 2}),
        exhaustive({"engine": "mesh", "tp": 2, "sequence_parallel": True}),
    ],
    ids=str,
)
def test_every_layout_counts_what_torch_counts_in_the_stock_model(options):
    family = load_family(MODEL)
    model = family.build_plain()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        family.plain_loss(model, family.make_batch([SAMPLE] * GLOBAL_BATCH)).backward()
    counts = counter.get_flop_counts()["Global"]
    # Half of causal attention is masked.
    expected = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2

    assert count_flops(layout(**options)) == pytest.approx(expected, rel=1e-3)


def test_frozen_weights_count_no_gradient():
    full = count_flops(layout(lora=None))
    with_lora = count_flops(layout(lora=LORA | {"rank": 1}))
    assert 0.6 * full < with_lora < 0.8 * full


def test_a_profile_has_a_trace_of_each_rank_and_changes_no_loss(xb):
    job = write_job(train={"steps": 6}, cluster={"devices_per_node": 2})
    assert xb("train", job, "--platform", "cpu", "--output", "plain").status == 0
    assert xb("train", job, "--platform", "cpu", "--profile").status == 0

    summary = Path("run/profiles/step-00000003/summary.txt").read_text()
    assert "updates 3 to 5" in summary
    rows = re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%", summary, re.MULTILINE)
    percentages = {activity: float(percentage) for activity, percentage in rows}
    assert list(percentages) == ["compute", "collectives", "data", "optimizer"]
    assert sum(percentages.values()) == pytest.approx(100, abs=0.3)
    assert percentages["collectives"] > 0

    traces = list(Path("run/profiles").rglob("*.json"))
    assert len(traces) == 2
    for trace in traces:
        events = json.loads(trace.read_bytes())["traceEvents"]
        assert any(event.get("name") == "aten::mm" for event in events)

    assert column("loss") == column("loss", "plain")
    assert all(mfu > 0 for mfu in column("mfu"))


def trace_event(name, category, *, start, end):
    """Return an event of a Chrome trace, from times in seconds."""
    return {"ph": "X", "cat": category, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "tid": 1}


@pytest.mark.parametrize(
    ("category", "collective", "product"),
    [("cpu_op", "gloo:all_reduce", "aten::mm"), ("kernel", "ncclDevKernel", "gemm")],
)
def test_a_collective_counts_only_while_nothing_is_computed(category, collective, product):
    events = [
        trace_event("xb::compute", "user_annotation", start=0, end=10),
        trace_event("xb::optimizer", "user_annotation", start=10, end=20),
        trace_event(collective, category, start=2, end=12),
        trace_event(collective, category, start=3, end=4),
        trace_event(product, category, start=0, end=5),
        trace_event(product, category, start=8, end=9),
    ]
    assert measure_exposed_collectives(events) == {"compute": 4, "data": 0, "optimizer": 2}
