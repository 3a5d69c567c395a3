"""Frozen weights can be stored in float8 or on the host, and are then loaded for one block at a time."""

from typing import NamedTuple

import pytest
import torch

from tests.harness import run_trace, spawn, started
from tests.jobs import CONFIGS, LORA, layout
from tests.reference import assert_parity, samples_for
from xbackend.training.batches import build_micro_batches

FLOAT8 = {"frozen_dtype": "float8"}
MATRICES_PER_LLAMA_BLOCK = 7


def has_float8_values(values):
    weight = torch.tensor(values)
    return torch.equal(weight, weight.to(torch.float8_e4m3fn).float())


def belongs_in_float8(name, values):
    """Return whether a weight is a frozen matrix of a block, and not one that its family keeps precise."""
    is_in_block = "blocks." in name or ".h." in name
    is_exempt = any(word in name for word in ("lora_", "norm", "gate"))
    return values.ndim == 2 and is_in_block and not is_exempt


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gpt2", {"tp": 2, "dp": 2, "swap_blocks": 3, **FLOAT8}),
        ("llama", {"engine": "deepspeed", "dp": 2, "zero": 2, "swap_blocks": 5, "recompute": "selective"}),
        ("hidream", {"engine": "deepspeed", "pp": 2, "recompute": "full", **FLOAT8}),
        ("cogvideox", {"engine": "mesh", "dp": 2, "tp": 2, "swap_blocks": 2, **FLOAT8}),
    ],
    ids=str,
)
def test_training_with_float8_or_swapped_weights_matches_the_reference(pretrained, model, settings):
    samples = samples_for(model)

    trace = run_trace(layout(micro=2, lora=LORA, **settings), model, samples, pretrained(model))

    assert_parity(model, samples, trace)
    for name, values in trace.weights[-1].items():
        # Most of HiDream's caption projections belong to a block's unit, but their names do not tell which.
        if "caption_projection" not in name:
            assert has_float8_values(values) == belongs_in_float8(name, values), name


class LoadedBlocks(NamedTuple):
    stored_weights: int
    #: The largest number of blocks whose stored weights had working memory at the same time.
    max_loaded_blocks: int


def _count_loaded_blocks(rank_info, job):
    """Run a backward pass, and count the loaded blocks whenever a trained weight gets its gradient."""
    with started(rank_info, job, "llama") as (family, _, engine):
        tensors = engine.layout.tensors
        stored = {name: local for name, local in tensors.items() if local.stored is not None}
        assert {local.stored.dtype for local in stored.values()} == {torch.float8_e4m3fn}

        counts = []

        def count_loaded(gradient):
            loaded_names = [name for name, local in stored.items() if local.tensor.untyped_storage().nbytes() > 0]
            # The names begin with "model.layers.N.".
            block_numbers = {name.split(".")[2] for name in loaded_names}
            counts.append(len(block_numbers))

        for local in tensors.values():
            if local.is_trained:
                local.tensor.register_hook(count_loaded)
        engine.backward(build_micro_batches(job, family, samples_for("llama"), 0, 1))
        return LoadedBlocks(stored_weights=len(stored), max_loaded_blocks=max(counts))


def test_only_the_running_block_has_its_weights_loaded():
    (loaded,) = spawn(1, _count_loaded_blocks, layout(micro=8, lora=LORA, **FLOAT8))

    assert loaded.stored_weights == CONFIGS["llama"]["num_hidden_layers"] * MATRICES_PER_LLAMA_BLOCK
    assert loaded.max_loaded_blocks == 1
