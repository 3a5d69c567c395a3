"""`model.freeze` leaves out of training what its patterns match, and a job that could not train is refused."""

import json

import pytest

from tests.checkpoint.runs import train
from tests.finetuning.jobs import ADDED_TOKENS, assert_same_training, write_job_on_base
from tests.sources.folders import (
    TEXT,
    TOKENS,
    build_starting_model,
    check_findings,
    load_with_transformers,
    save_model,
)
from tests.verify.command import verify


@pytest.mark.parametrize(
    ("model", "patterns", "frozen_words"),
    [
        ("llama", ["head", "layers.[0]"], ["lm_head", "layers.0."]),
        ("llama", "*norm", ["norm"]),
        ("llama", ["norm"], ["model.norm."]),
        ("qwen3", ["lm_head"], ["embed_tokens"]),
        ("gpt2", ["bias", "h.1.mlp.c_fc.weight"], ["bias", "h.1.mlp.c_fc."]),
    ],
    ids=str,
)
def test_patterns_freeze_what_they_match(model, patterns, frozen_words):
    save_model(model)
    write_job_on_base(TEXT, model={"freeze": patterns})
    expected = load_with_transformers()
    for name, parameter in expected.named_parameters():
        parameter.requires_grad_(not any(word in name for word in frozen_words))

    assert_same_training(build_starting_model(), expected, TOKENS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (['model.freeze=["layers.2"]'], "model.freeze: 'layers.2' matches no module or parameter"),
        (['model.freeze=["*"]'], "model.freeze matches every parameter"),
        (['model.freeze=["mlp"]', "lora.rank=2"], "Name what is to train in lora.train_modules"),
        (['model.freeze=["mlp"]', "memory.swap_blocks=1"], "and not for model.freeze"),
    ],
    ids=str,
)
def test_unusable_patterns_are_refused(xb, settings, message):
    save_model()
    assert check_findings(xb, *settings).count(message) == 1


def test_added_tokens_whose_rows_are_frozen_get_a_warning(xb):
    save_model()
    write_job_on_base(TEXT, model={"added_tokens": ADDED_TOKENS, "freeze": ["embedding"]})

    assert "warning: model.freeze matches model.embed_tokens.weight, so the rows of" in check_findings(xb)
    assert "model.added_tokens" not in check_findings(xb, 'model.freeze=["mlp"]')


def test_a_stage_with_nothing_to_train_is_refused_before_launch(xb):
    save_model()
    write_job_on_base(TEXT, model={"freeze": ["embedding", "layers.0"]}, parallel={"pp": 2})
    message = "pipeline stage 0 would have nothing to train: it runs blocks 0 to 0"

    assert message in check_findings(xb, "cluster.devices_per_node=2")
    result = train(xb, devices=2, status=2)
    assert message in result.err
    assert "training samples" not in result.err


@pytest.mark.exhaustive
def test_the_planner_leaves_out_layouts_with_a_stage_that_does_not_train(xb):
    def plan_pipeline_degrees(patterns):
        write_job_on_base(TEXT, model={"freeze": patterns})
        result = xb("plan", "job.toml", "--platform", "cpu", "--devices", 2, "--json", "--all")
        assert result.status == 0, result.err
        return {layout["pp"] for layout in json.loads(result.out)["candidates"]}

    save_model()
    assert plan_pipeline_degrees(["embedding"]) == {1, 2}
    assert plan_pipeline_degrees(["embedding", "layers.0"]) == {1}


@pytest.mark.exhaustive
def test_verify_and_rehearse_take_patterns_for_layers_that_they_cut(xb):
    save_model()
    write_job_on_base(TEXT, model={"freeze": ["embedding", "layers.1.mlp"]})
    for result in (verify(xb, "--layers", 1), xb("train", "job.toml", "--platform", "cpu", "--rehearse")):
        assert result.status == 0, result.out + result.err


@pytest.mark.exhaustive
def test_a_run_does_not_resume_with_other_patterns(xb):
    save_model()
    write_job_on_base(TEXT, model={"freeze": ["mlp"]})
    train(xb, "train.steps=1")
    assert 'model.freeze was ["mlp"], and is now []' in train(xb, "model.freeze=[]", status=2).err
