"""Exports mean the same under the last transformers 4, which many servers run, as under ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoint import published, under_transformers4
from tests.checkpoint.exports import export, rewrite_as_format_1
from tests.checkpoint.released import FIXTURES
from tests.checkpoint.runs import train
from tests.checkpoint.under_transformers4 import logits_of, read_folder
from tests.harness import load_family
from tests.jobs import CONFIGS, write_job
from tests.reference import scattered, stock_model

PACKAGES = Path(__file__).parents[2] / ".venv-transformers4/packages"

_LONGROPE_FACTORS = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 5.0], "factor": 16.0}
_ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    "yarn-without-original-length": {"rope_type": "yarn", "factor": 4.0},
    "longrope": {"rope_type": "longrope", "original_max_position_embeddings": 8, **_LONGROPE_FACTORS},
    "llama3": published.LLAMA3_ROPE,
}
_WIDER_LLAMA = CONFIGS["llama"] | {"hidden_size": 64}
_PHI3_ROPE = {
    "max_position_embeddings": 32,
    "original_max_position_embeddings": 8,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 5.0]},
}
_MIXED_WINDOWS = ["sliding_attention", "full_attention", "sliding_attention", "full_attention", "full_attention"]


def llama_with_rope(rope):
    return CONFIGS["llama"] | {"max_position_embeddings": 32, "rope_parameters": rope | {"rope_theta": 50.0}}


#: The configs whose exports are compared between the versions, by the names of their folders.
VARIANTS = {
    **{name: llama_with_rope(rope) for name, rope in _ROPES.items()},
    **{name: CONFIGS[name] for name in ("mistral", "qwen2", "qwen3", "llama-tied-biased")},
    "mistral-without-window": CONFIGS["mistral"] | {"sliding_window": None, "rope_theta": 1e6},
    "qwen3-mixed": CONFIGS["qwen3"] | {"use_sliding_window": True, "sliding_window": 4, "layer_types": _MIXED_WINDOWS},
    "gpt2": CONFIGS["gpt2"],
    "gpt2-untied": CONFIGS["gpt2-untied"],
    # These have the spellings of their published configs, which transformers 5 would write in another way.
    "gpt-neox": _WIDER_LLAMA | {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 50},
    "qwen3-moe": CONFIGS["causal-qwen3_moe"],
    "phi3": _WIDER_LLAMA | _PHI3_ROPE | {"model_type": "phi3"},
}


@pytest.fixture
def transformers4():
    """Return a function that runs Python with transformers 4 in front of the installed packages."""
    if not PACKAGES.is_dir():
        assert not os.environ.get("XB_REQUIRE_TRANSFORMERS4"), f"{PACKAGES} is missing"
        pytest.skip("transformers 4 is not installed: `make test` does that")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(PACKAGES), "HF_HUB_OFFLINE": "1"}
        subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, timeout=280)

    return run


def find_differences(found, expected):
    """Return the keys in which one reading of a folder differs from another, or the error that ended the reading."""
    if "error" in found:
        return [found["error"]]

    keys = [key for key in expected if key != "logits" and found[key] != expected[key]]
    found_logits = torch.tensor(found["logits"])
    expected_logits = torch.tensor(expected["logits"])
    if not torch.allclose(found_logits, expected_logits, rtol=1e-4, atol=1e-4):
        keys.append("logits")
    return keys


def write_variant(name):
    """Write a variant's folder, and return the stock model's reading. Only the config is written as an export's is."""
    config = VARIANTS[name]
    family = load_family(config)
    model = scattered(stock_model(config)).eval()

    model.save_pretrained(name)
    Path(name, "generation_config.json").unlink()
    family.write_config(Path(name), torch.float32)
    return {"logits": logits_of(model)}


def export_an_unchanged_chat_model(xb):
    """Train a published model at a rate of zero, and export it into ./unchanged and ./without-source.

    The second export is from a checkpoint of format 1, after the source has moved to ./moved.
    """
    published.write_chat_model("source")
    write_job(
        model={"source": "source", "config": None}, data={"tokenizer": None}, optimizer={"lr": 0}, train={"steps": 1}
    )
    train(xb)
    export(xb, "run", "unchanged")

    Path("source").rename("moved")
    rewrite_as_format_1("run/checkpoints/step-00000001")
    export(xb, "run", "without-source")


def test_transformers_4_reads_exports_as_it_reads_their_sources_and_as_we_do(xb, transformers4):
    """All cases share one test, since starting the other version takes longer than all the rest."""
    export_an_unchanged_chat_model(xb)
    shutil.copytree(FIXTURES / "v1-full/run", "released")
    export(xb, "released", "byte-level")
    as_trained = {name: write_variant(name) for name in VARIANTS}

    chat_exports = ["unchanged", "without-source"]
    exports = [*chat_exports, "byte-level", *VARIANTS]
    transformers4(under_transformers4.__file__, "moved", *exports)
    in_version_4 = published.read_json("readings.json")
    in_version_5 = {name: read_folder(name) for name in exports}

    comparisons = {}
    for name in exports:
        comparisons[f"{name} in both versions"] = find_differences(in_version_4[name], in_version_5[name])
    for name in VARIANTS:
        comparisons[f"{name} as trained"] = find_differences(in_version_5[name], as_trained[name])
    for name in chat_exports:
        comparisons[f"{name} as its source"] = find_differences(in_version_4[name], in_version_4["moved"])

    failures = {comparison: keys for comparison, keys in comparisons.items() if keys}
    assert failures == {}
    assert in_version_4["byte-level"]["eos_token_id"] == 0
