"""Exports mean the same under the last transformers 4, which many servers run, as under ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoint import published, under_transformers4
from tests.checkpoint.runs import train
from tests.checkpoint.test_export import export
from tests.checkpoint.test_side_files import as_first_format
from tests.checkpoint.under_transformers4 import logits_of, reading
from tests.jobs import CONFIGS, write_job
from tests.reference import scattered, stock_model
from xbackend.spec.registry import family_with

PACKAGES = Path(__file__).parents[2] / ".venv-transformers4/packages"
FIRST_FORMAT_RUN = Path(__file__).parent / "fixtures/v1-full/run"

_LONG = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 5.0], "factor": 16.0}
_ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    "yarn-without-original-length": {"rope_type": "yarn", "factor": 4.0},
    "longrope": {"rope_type": "longrope", "original_max_position_embeddings": 8, **_LONG},
    "llama3": published.LLAMA3_ROPE,
}
_MIXED_WINDOWS = ["sliding_attention", "full_attention", "sliding_attention", "full_attention", "full_attention"]
VARIANTS = {
    **{
        name: CONFIGS["llama"] | {"max_position_embeddings": 32, "rope_parameters": rope | {"rope_theta": 50.0}}
        for name, rope in _ROPES.items()
    },
    **{name: CONFIGS[name] for name in ("mistral", "qwen2", "qwen3", "llama-tied-biased")},
    "mistral-without-window": CONFIGS["mistral"] | {"sliding_window": None, "rope_theta": 1e6},
    "qwen3-mixed": CONFIGS["qwen3"] | {"use_sliding_window": True, "sliding_window": 4, "layer_types": _MIXED_WINDOWS},
    "gpt2": CONFIGS["gpt2"],
    "gpt2-untied": CONFIGS["gpt2-untied"],
}


@pytest.fixture
def transformers4():
    """Runs Python with that version in front of our packages."""
    if not PACKAGES.is_dir():
        assert not os.environ.get("XB_REQUIRE_TRANSFORMERS4"), f"{PACKAGES} is missing"
        pytest.skip("transformers 4 is not installed: `make test` does that")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(PACKAGES), "HF_HUB_OFFLINE": "1"}
        subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, timeout=280)

    return run


def differences(found, expected):
    if "error" in found:
        return [found["error"]]
    keys = [key for key in expected if key != "logits" and found[key] != expected[key]]
    if not torch.allclose(torch.tensor(found["logits"]), torch.tensor(expected["logits"]), rtol=1e-4, atol=1e-4):
        keys.append("logits")
    return keys


def write_variant(name):
    """Returns the stock model's logits. Only the config is ours: the weights need no run."""
    config = VARIANTS[name]
    model = scattered(stock_model(config)).eval()
    family_with("model_types", config["model_type"]).load(config, "fp32").write_config(Path(name), torch.float32)
    save_file(dict(model.named_parameters()), f"{name}/model.safetensors", {"format": "pt"})
    return {"logits": logits_of(model)}


def test_transformers_4_reads_exports_as_it_reads_their_sources_and_as_we_do(xb, transformers4):
    """One test, since starting the other version takes longer than all the rest."""
    published.write_chat_model("source")
    unchanged = {"optimizer": {"lr": 0}, "train": {"steps": 1}}
    write_job(model={"source": "source", "config": None}, data={"tokenizer": None}, **unchanged)
    train(xb)
    export(xb, "run", "unchanged")
    Path("source").rename("moved")
    as_first_format("run/checkpoints/step-00000001")
    export(xb, "run", "without-source")
    shutil.copytree(FIRST_FORMAT_RUN, "released")
    export(xb, "released", "byte-level")
    trained = {name: write_variant(name) for name in VARIANTS}

    exports = ["unchanged", "without-source", "byte-level", *VARIANTS]
    transformers4(under_transformers4.__file__, "moved", *exports)
    older = published.read_json("readings.json")
    ours = {name: reading(name) for name in exports}
    found = {f"{name} in both versions": differences(older[name], ours[name]) for name in exports}
    found |= {f"{name} as trained": differences(ours[name], trained[name]) for name in VARIANTS}
    found |= {f"{name} as its source": differences(older[name], older["moved"]) for name in exports[:2]}
    assert {name: keys for name, keys in found.items() if keys} == {}
    assert older["byte-level"]["ends"] == 0
