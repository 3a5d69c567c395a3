"""Frozen weights in float8 or on the host."""

import pytest
import torch

from tests.harness import run_trace, spawn, started
from tests.jobs import LORA, layout
from tests.reference import assert_parity, samples_for
from xbackend.training.batches import micro_batches

FLOAT8 = {"frozen_dtype": "float8"}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt2", {"tp": 2, "dp": 2, "swap_blocks": 3, **FLOAT8}),
        ("llama", {"engine": "deepspeed", "dp": 2, "zero": 2, "swap_blocks": 5, "recompute": "selective"}),
        ("hidream", {"engine": "deepspeed", "pp": 2, "recompute": "full", **FLOAT8}),
        ("cogvideox", {"engine": "mesh", "dp": 2, "tp": 2, "swap_blocks": 2, **FLOAT8}),
    ],
    ids=str,
)
def test_training_is_the_stock_models_on_the_stored_weights(pretrained, model, options):
    samples = samples_for(model)
    trace = run_trace(layout(micro=2, lora=LORA, **options), model, samples, pretrained(model))
    assert_parity(model, samples, trace)
    weights = {name: torch.tensor(values) for name, values in trace.weights[-1].items()}
    rounded = {name for name, weight in weights.items() if torch.equal(weight, weight.to(torch.float8_e4m3fn).float())}
    matrices = {name for name, w in weights.items() if w.ndim == 2 and ("blocks." in name or ".h." in name)}
    expected = {name for name in matrices if not any(word in name for word in ("lora_", "norm", "gate"))}
    assert {name for name in rounded if "caption_projection" not in name} == expected


def most_blocks_present(rank_info, job):
    with started(rank_info, job, "llama") as (family, _, engine):
        stored = [held for held in engine.layout.held.values() if held.stored is not None]
        assert {held.stored.dtype for held in stored} == {torch.float8_e4m3fn}
        counts = []

        def count(_):
            counts.append(len({h.shard.name.split(".")[2] for h in stored if h.tensor.untyped_storage().nbytes()}))

        for held in engine.layout.held.values():
            if held.trained:
                held.tensor.register_hook(count)
        engine.backward(micro_batches(job, family, samples_for("llama"), 0, 1))
        return len(stored), max(counts)


def test_only_the_running_block_has_its_weights_in_full():
    assert spawn(1, most_blocks_present, layout(micro=8, lora=LORA, **FLOAT8)) == [(5 * 7, 1)]
