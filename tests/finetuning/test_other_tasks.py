"""Added tokens, trained modules and frozen parameters in jobs for conversations, preferences and diffusion."""

import json
import math
from pathlib import Path

import pytest

from tests.checkpoint.published import write_chat_model
from tests.checkpoint.runs import train
from tests.diffusion.conftest import pipelines  # noqa: F401
from tests.diffusion.pipelines import write_media_job
from tests.jobs import column, write_job
from tests.sources.folders import check_findings
from tests.verify.command import verify

pytestmark = pytest.mark.exhaustive


def write_job_on_rows(row, *, model, **tables):
    """Write ./job.toml on a chat model, and on eight rows like `row` with different prompts."""
    write_chat_model("base")
    rows = [row | {"prompt": f"the dog {number} <think>"} for number in range(8)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"path": "rows.jsonl", "tokenizer": None, "seq_len": 64, "chat_template": "chatml"}
    added_tokens = ["<|im_start|>", "<|im_end|>", "<think>"]
    write_job(model={"source": "base", "config": None, "added_tokens": added_tokens} | model, data=data, **tables)


def assert_verified(xb, *options):
    result = verify(xb, "--steps", 2, *options)
    assert result.status == 0, result.out + result.err


def test_conversations_with_added_tokens_and_a_frozen_module(xb):
    write_job_on_rows({"completion": "a <think> fox"}, model={"freeze": ["mlp"]})
    assert_verified(xb)


def test_the_reference_of_preferences_has_the_added_tokens_rows(xb):
    write_job_on_rows({"chosen": "a <think> fox", "rejected": "no"}, model={}, lora={"train_modules": ["*norm"]})
    train(xb, "train.steps=2")
    first, second = column("loss")
    assert first == pytest.approx(math.log(2), rel=1e-5)
    assert second < first


def test_a_diffusion_model_can_be_frozen_but_trains_no_module_beside_a_lora(xb, pipelines):  # noqa: F811
    write_media_job("wan", pipelines, model={"freeze": ["attn2", "patch_embedding"]})
    assert_verified(xb)

    findings = check_findings(xb, "model.freeze=[]", "lora.train_modules=proj_out")
    assert "only a language model can train modules beside a LoRA" in findings
    assert "has no vocabulary" in check_findings(xb, "model.added_tokens=word")
