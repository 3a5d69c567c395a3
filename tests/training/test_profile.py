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
from xbackend.training.batches import micro_batches
from xbackend.training.chrome_trace import exposed_collectives

MODEL = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
MODEL |= {"num_hidden_layers": 2}
SAMPLE = Sample({key: torch.arange(SEQ_LEN).numpy() for key in ("tokens", "labels")}, seed=0)


def _flops(rank_info, job):
    with started(rank_info, job, MODEL) as (family, _, engine):
        engine.backward(micro_batches(job, family, [SAMPLE] * GLOBAL_BATCH, engine.dp_rank, 1))
        return float(engine.flops)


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
    family, job = load_family(MODEL), layout(**options)
    model = family.build_plain()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        family.plain_loss(model, family.make_batch([SAMPLE] * GLOBAL_BATCH)).backward()
    counts = {str(operator): flops for operator, flops in counter.get_flop_counts()["Global"].items()}
    # Half of causal attention is masked.
    assert spawn(job.world_size, _flops, job)[0] == pytest.approx(counts["aten.mm"] + counts["aten.bmm"] / 2, rel=1e-3)


def test_frozen_weights_count_no_gradient():
    full, adapted = (spawn(1, _flops, layout(lora=lora))[0] for lora in (None, LORA | {"rank": 1}))
    assert 0.6 * full < adapted < 0.8 * full


def test_a_profile_has_a_trace_of_each_rank_and_changes_no_loss(xb):
    job = write_job(train={"steps": 6}, cluster={"devices_per_node": 2})
    assert xb("train", job, "--platform", "cpu", "--output", "plain").status == 0
    assert xb("train", job, "--platform", "cpu", "--profile").status == 0
    printed = Path("run/profiles/step-00000003/summary.txt").read_text()
    shares = dict(re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%", printed, re.MULTILINE))
    assert list(shares) == ["compute", "collectives", "data", "optimizer"] and "updates 3 to 5" in printed
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.3) and float(shares["collectives"]) > 0
    traces = [json.loads(path.read_bytes()) for path in Path("run/profiles").rglob("*.json")]
    assert len(traces) == 2 and all(any(e.get("name") == "aten::mm" for e in t["traceEvents"]) for t in traces)
    assert column("loss") == column("loss", "plain") and all(mfu > 0 for mfu in column("mfu"))


@pytest.mark.parametrize(
    ("category", "collective", "product"),
    [("cpu_op", "gloo:all_reduce", "aten::mm"), ("kernel", "ncclDevKernel", "gemm")],
)
def test_a_collective_counts_only_while_nothing_is_computed(category, collective, product):
    def event(name, start, end, category=category):
        return {"ph": "X", "cat": category, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "tid": 1}

    phases = [event("xb::compute", 0, 10, "user_annotation"), event("xb::optimizer", 10, 20, "user_annotation")]
    work = [event(collective, 2, 12), event(collective, 3, 4), event(product, 0, 5), event(product, 8, 9)]
    assert exposed_collectives(phases + work) == {"compute": 4, "data": 0, "optimizer": 2}
