"""Whole DPO runs: the reference is always the model that the run began with, and the metrics are the stock model's."""

import itertools
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.conversations import MedianWords, generate_rows, write_chat_model, write_rows
from tests.checkpoint.runs import train
from tests.jobs import column, read_metrics, write_job
from tests.reference import scattered

BETA = 0.2
SEQ_LEN = 192


@pytest.fixture
def tokenizer():
    """Write ./model, 8 pairs for training and 3 for validation, and return the model's tokenizer."""
    tokenizer = write_chat_model(Path("model"), layers=2, width=32, mlp_width=64, heads=4, vocabulary=300)
    write_rows(Path("pairs.jsonl"), list_pairs(tokenizer)[:8])
    write_rows(Path("held-out.jsonl"), list_pairs(tokenizer)[8:])
    return tokenizer


def list_pairs(tokenizer):
    rows = generate_rows("dpo", MedianWords(question=2, answer=3), tokenizer, max_tokens=SEQ_LEN)
    return list(itertools.islice(rows, 11))


def write_dpo_job(**tables):
    write_job(
        model={"source": "model", "config": None},
        data={"path": "pairs.jsonl", "tokenizer": None, "seq_len": SEQ_LEN, "cache": "cache"},
        optimizer={"lr": 1e-3},
        dpo={"beta": BETA},
        **tables,
    )


def answer_log_prob(model, tokenizer, prompt, answer):
    """Return the stock model's log-probability of an answer and its end-of-turn token."""
    prompt_length = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    tokens = torch.tensor(tokenizer.apply_chat_template(prompt + answer)["input_ids"])
    with torch.no_grad():
        log_probs = model(tokens[None, :-1]).logits[0].double().log_softmax(dim=-1)
    return log_probs.gather(1, tokens[1:, None])[prompt_length - 1 :].sum()


def assert_validation_metrics(metrics, tokenizer, *, trained, reference):
    """Assert that a run's metrics on the held-out pairs are those that the two stock models give."""
    rewards = {"chosen": [], "rejected": []}
    for pair in list_pairs(tokenizer)[8:]:
        for side, side_rewards in rewards.items():
            trained_log_prob = answer_log_prob(trained, tokenizer, pair["prompt"], pair[side])
            reference_log_prob = answer_log_prob(reference, tokenizer, pair["prompt"], pair[side])
            side_rewards.append(BETA * (trained_log_prob - reference_log_prob))
    chosen = torch.stack(rewards["chosen"])
    rejected = torch.stack(rewards["rejected"])

    expected = {
        "eval_loss": -torch.nn.functional.logsigmoid(chosen - rejected).mean(),
        "eval_chosen_reward": chosen.mean(),
        "eval_rejected_reward": rejected.mean(),
        "eval_reward_margin": (chosen - rejected).mean(),
        "eval_reward_accuracy": (chosen > rejected).double().mean(),
    }
    assert chosen.abs().max() > 1e-3
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(value.item(), abs=2e-5), name


def load_stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def test_a_run_resumes_with_its_reference_in_another_layout_and_without_its_cache(xb, tokenizer):
    write_dpo_job()
    train(xb, "train.steps=5", output="unbroken")
    train(xb, "train.steps=3")
    shutil.rmtree("cache")
    train(xb, "train.steps=5", "eval.path=held-out.jsonl", "parallel.cp=2", devices=2)

    assert column("loss") == pytest.approx(column("loss", "unbroken"), rel=1e-4)
    assert column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert column("loss")[-1] < math.log(2) - 0.01

    assert xb("export", "run", "exported").status == 0
    assert_validation_metrics(
        read_metrics()[-1], tokenizer, trained=load_stock("exported"), reference=load_stock("model")
    )


def test_the_reference_of_a_continued_adapter_includes_that_adapter_and_no_dropout(xb, tokenizer):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(load_stock("model"), config).save_pretrained("adapter")
    write_dpo_job(lora={"adapter": "adapter", "dropout": 0.5}, eval={"path": "held-out.jsonl"})
    train(xb, "model.config.attention_dropout=0.5", "optimizer.lr=0.05")

    first, *_, last = read_metrics()
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["chosen_reward"] == first["rejected_reward"] == 0

    assert xb("export", "run", "exported", "--format", "peft").status == 0
    assert_validation_metrics(
        last,
        tokenizer,
        trained=peft.PeftModel.from_pretrained(load_stock("model"), "exported"),
        reference=peft.PeftModel.from_pretrained(load_stock("model"), "adapter"),
    )


def change_weights(tokenizer):
    scattered(load_stock("model")).save_pretrained("model")


def put_an_adapter_beside_the_weights(tokenizer):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(load_stock("model"), config).save_pretrained("model")


def change_template(tokenizer):
    tokenizer.chat_template = "Answer. " + tokenizer.chat_template
    tokenizer.save_pretrained("model")


def change_a_row(tokenizer):
    write_rows(Path("pairs.jsonl"), list_pairs(tokenizer)[1:9])


def shorten_the_limit(tokenizer):
    job = Path("job.toml")
    job.write_text(job.read_text().replace(f"seq_len = {SEQ_LEN}", "seq_len = 40"))


def damage_the_cache(tokenizer):
    (file,) = Path("cache/scores").iterdir()
    file.write_bytes(file.read_bytes()[:-40])


def test_scores_are_cached_until_something_that_they_depend_on_changes(xb, tokenizer):
    write_dpo_job(train={"steps": 1})
    train(xb)
    (cache_file,) = Path("cache/scores").iterdir()
    first_write = cache_file.stat().st_mtime_ns
    train(xb, output="again")
    assert cache_file.stat().st_mtime_ns == first_write

    model_changes = (change_weights, put_an_adapter_beside_the_weights)
    for change in (damage_the_cache, *model_changes, change_template, change_a_row, shorten_the_limit):
        change(tokenizer)
        train(xb, output=change.__name__)
        (metrics,) = read_metrics(change.__name__)
        assert metrics["chosen_reward"] == metrics["rejected_reward"] == 0, change.__name__


def test_a_run_is_neither_resumed_nor_evaluated_against_another_reference(xb, tokenizer):
    write_dpo_job(train={"steps": 1}, eval={"path": "held-out.jsonl"})
    train(xb)
    put_an_adapter_beside_the_weights(tokenizer)

    message = "another reference model: the adapter beside the weights of model.source has changed"
    assert message in train(xb, "train.steps=2", status=2).err
    assert message in xb("eval", "job.toml", "--platform", "cpu").err


@pytest.mark.exhaustive
def test_a_random_reference_keeps_its_seed(xb, tokenizer):
    write_dpo_job(train={"steps": 1})
    train(xb, "model.init=random", "train.seed=1")

    result = train(xb, "model.init=random", "train.seed=2", "train.steps=2", status=2)
    assert "its random weights were drawn from train.seed = 1" in result.err


def test_dpo_refuses_to_continue_the_checkpoint_of_a_chat_run(xb, tokenizer):
    write_rows(Path("chat.jsonl"), [{"messages": pair["prompt"] + pair["chosen"]} for pair in list_pairs(tokenizer)])
    write_dpo_job(train={"steps": 1})
    train(xb, "data.path=chat.jsonl", "train.objective=chat", output="chat")

    result = train(xb, "checkpoint.start_from=chat", "train.steps=2", "train.objective=dpo", status=2)
    assert "was trained with chat, and a dpo run must begin at its own reference model" in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["deepspeed", "mesh"])
def test_another_engine_resumes_a_dpo_run(xb, tokenizer, engine):
    write_dpo_job(lora={"rank": 2})
    train(xb, "train.steps=4", output="unbroken")
    train(xb, "train.steps=2", "parallel.pp=2", devices=2)
    train(xb, "train.steps=4", f"parallel.engine={engine}", "parallel.zero=3", devices=2)
    assert column("loss") == pytest.approx(column("loss", "unbroken"), rel=1e-4)


@pytest.mark.parametrize("task", ["dpo", pytest.param("chat", marks=pytest.mark.exhaustive)])
def test_verify_passes_with_padding_and_shared_prompts(xb, tokenizer, task):
    write_rows(Path("chat.jsonl"), [{"messages": pair["prompt"] + pair["chosen"]} for pair in list_pairs(tokenizer)])
    write_dpo_job(train={"micro_batch_size": 2}, parallel={"tp": 2, "sequence_parallel": True})
    path = "pairs.jsonl" if task == "dpo" else "chat.jsonl"

    result = xb("verify", "job.toml", "--platform", "cpu", "--devices", 2, "--set", f"data.path={path}")
    assert result.status == 0, result.out + result.err
