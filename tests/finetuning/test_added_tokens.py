"""`model.added_tokens` gives the tokenizer and the model that transformers makes of the same tokens."""

import json

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.checkpoint.exports import export, load
from tests.checkpoint.published import write_bpe_tokenizer, write_model, write_sentencepiece_tokenizer
from tests.checkpoint.runs import train
from tests.finetuning.jobs import (
    ADDED_TOKENS,
    TEXT_WITH_ADDED_TOKENS,
    TOKENS_WITH_ADDED_TOKENS,
    add_rows_with_transformers,
    assert_same_training,
    write_job_on_base,
)
from tests.jobs import exhaustive, write_job
from tests.sources.folders import (
    TEXT,
    TOKENS,
    build_starting_model,
    check_findings,
    load_job,
    load_with_transformers,
    save_model,
)
from tests.verify.command import verify
from xbackend.data.tokenizer import load_job_tokenizer
from xbackend.errors import InputError
from xbackend.job.model import resolve_model


@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize(("count", "rows"), [(2, 259), (5, 261)], ids=["spare-rows", "grown"])
def test_new_rows_are_the_mean_of_the_old_tokens(monkeypatch, model, count, rows):
    monkeypatch.setattr("xbackend.modeling.added_tokens._ROWS_PER_READ", 100)
    save_model(model)
    write_job_on_base(TEXT, model={"added_tokens": ADDED_TOKENS[:count]})

    ours = build_starting_model()
    expected = add_rows_with_transformers(load_with_transformers(), count)

    assert ours.config.vocab_size == rows
    torch.testing.assert_close(ours.state_dict(), expected.state_dict())
    assert_same_training(ours, expected, TOKENS)


def test_a_token_that_the_tokenizer_has_keeps_its_id_and_its_rows():
    write_model("base")
    write_bpe_tokenizer("base")
    stock = AutoTokenizer.from_pretrained("base")
    write_job(model={"source": "base", "config": None, "added_tokens": ["<|user|>", "q"]}, data={"tokenizer": None})

    file = load_job()
    assert load_job_tokenizer(file, resolve_model(file)).stock.get_vocab() == stock.get_vocab()
    torch.testing.assert_close(build_starting_model().state_dict(), load_with_transformers().state_dict())


def test_added_tokens_change_the_key_of_the_token_cache():
    save_model()
    fingerprints = set()
    for tokens in ([], ["<b>"], ["<c>"]):
        write_job_on_base(TEXT, model={"added_tokens": tokens})
        file = load_job()
        fingerprints.add(load_job_tokenizer(file, resolve_model(file)).fingerprint)
    assert len(fingerprints) == 3


@pytest.mark.parametrize(
    ("write_tokenizer", "lora"),
    [(write_bpe_tokenizer, None), exhaustive(write_bpe_tokenizer, {}), exhaustive(write_sentencepiece_tokenizer, {})],
)
def test_the_export_has_the_tokens_and_can_be_trained_on(xb, write_tokenizer, lora):
    write_tokenizer("base")
    expected = AutoTokenizer.from_pretrained("base")
    old_size = len(expected)
    write_model("base", vocab_size=old_size)
    added = ["<|tool|>", "<think>"]
    tables = {} if lora is None else {"lora": lora}
    write_job(model={"source": "base", "config": None, "added_tokens": added}, data={"tokenizer": None}, **tables)
    train(xb, "train.steps=1")

    export(xb, "run", "model")
    model = load("model") if lora is None else peft.AutoPeftModelForCausalLM.from_pretrained("model")
    assert len(model.get_output_embeddings().weight) == old_size + 2

    tokenizer = AutoTokenizer.from_pretrained("model")
    expected.add_tokens(added)
    text = "the dog<|tool|>jumps<think>"
    assert tokenizer.encode(text) == expected.encode(text)
    assert tokenizer.decode([old_size, old_size + 1], skip_special_tokens=True) == "<think>"
    assert tokenizer.chat_template == expected.chat_template

    # The same job on its own export adds nothing, and starts from the trained rows.
    continued = build_starting_model("model.source=model" if lora is None else "lora.adapter=model")
    assert torch.equal(continued.get_output_embeddings().weight, model.get_output_embeddings().weight)

    result = xb("sample", "run", "the<think>", "--max-tokens", 2, "--platform", "cpu")
    assert result.status == 0, result.err
    assert "<think>" in result.out


def test_the_samples_have_the_added_tokens(xb):
    save_model()
    write_job_on_base(TEXT_WITH_ADDED_TOKENS, model={"added_tokens": ADDED_TOKENS})
    report = json.loads(xb("check", "job.toml", "--json", "--show", 1).out)
    assert report["samples"][0]["tokens"] == TOKENS_WITH_ADDED_TOKENS[0, :-1].tolist()


def test_a_repeated_token_and_a_missing_tokenizer_are_refused(xb):
    write_job(model={"added_tokens": ["<b>", "<b>"]})
    with pytest.raises(InputError, match="has '<b>' 2 times"):
        load_job()

    write_job(model={"added_tokens": "<b>"}, data={"tokenizer": None})
    assert "the model has no tokenizer" in check_findings(xb)


@pytest.mark.exhaustive
def test_a_run_does_not_resume_with_other_tokens(xb):
    write_job(model={"added_tokens": ["<b>"]})
    train(xb, "train.steps=1")
    result = train(xb, 'model.added_tokens=["<c>"]', status=2)
    assert 'model.added_tokens was ["<b>"], and is now ["<c>"]' in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("tables", [{}, {"lora": {}}], ids=str)
def test_verify_plan_and_rehearse_take_added_tokens(xb, tables):
    save_model("qwen3")
    write_job_on_base(TEXT_WITH_ADDED_TOKENS, model={"added_tokens": ADDED_TOKENS}, parallel={"tp": 2}, **tables)

    for result in (
        verify(xb, "--devices", 2),
        xb("plan", "job.toml", "--platform", "cpu", "--devices", 2),
        xb("train", "job.toml", "--platform", "cpu", "--rehearse"),
    ):
        assert result.status == 0, result.out + result.err
        assert "no stock loader" not in result.err
