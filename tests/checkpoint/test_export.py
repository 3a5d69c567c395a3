"""The stock libraries load an export, and compute with it what the trainer did."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.checkpoint.exports import TEXT, VOCABULARY_SIZE, export, job_on, load
from tests.checkpoint.runs import assert_identical, read_saved_tensors, train
from tests.jobs import LORA, SEQ_LEN, column, write_job
from tests.reference import scattered


def compute_loss(model):
    """Return a stock model's loss on the one training sample, which is TEXT and the end token 0."""
    tokens = torch.tensor([[*TEXT.encode(), 0]])
    assert tokens.shape[1] == SEQ_LEN + 1
    return model(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize("model", ["llama", "gpt2", "qwen2"])
def test_stock_transformers_loads_what_was_trained(xb, model):
    job_on(model, parallel={"tp": 2}, checkpoint={"every_steps": 2})
    train(xb)
    shutil.rmtree("base")

    export(xb, "run", "out", "--step", 2, "--shard-size", "20KB")
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2

    stock = load("out")
    assert stock.get_input_embeddings().weight.shape[0] == VOCABULARY_SIZE
    # The third update reports the loss of the weights that the second one left.
    assert compute_loss(stock) == pytest.approx(column("loss")[2], rel=1e-5)
    weights = {name: tensor for name, tensor in read_saved_tensors(step=2).items() if not name.startswith("optimizer.")}
    assert_identical(dict(stock.named_parameters()), weights)

    tokenizer = AutoTokenizer.from_pretrained("out")
    text = "Āb 12\n中 's"
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == 0


def test_the_dtype_is_the_runs_or_the_chosen_one(xb):
    job_on("llama", train={"precision": "bf16"})
    train(xb)

    options_by_dtype = {torch.bfloat16: [], torch.float32: ["--dtype", "fp32"]}
    for dtype, options in options_by_dtype.items():
        export(xb, "run", str(dtype), *options)
        stock = load(str(dtype))
        assert torch.equal(stock.lm_head.weight, read_saved_tensors()["lm_head.weight"].to(dtype))
        assert stock.dtype == dtype


@pytest.mark.parametrize(("model", "lora"), [("gpt2", LORA), ("llama", {"rslora": True, "targets": ["0.mlp.*"]})])
def test_an_adapter_and_its_merge_compute_what_the_trainer_did(xb, model, lora):
    job_on(model, lora=lora, parallel={"tp": 2}, checkpoint={"every_steps": 2})
    train(xb)
    first_loss, _, trained_loss = column("loss")
    assert first_loss == pytest.approx(compute_loss(load("base")), rel=1e-5)
    assert trained_loss < 0.99 * first_loss

    export(xb, "run", "adapter", "--step", 2)
    export(xb, "run", "merged", "--step", 2, "--merge")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert_identical(peft.get_peft_model_state_dict(adapted), load_file("adapter/adapter_model.safetensors"))
    assert compute_loss(adapted) == pytest.approx(trained_loss, rel=1e-5)
    assert compute_loss(load("merged")) == pytest.approx(trained_loss, rel=1e-5)


def test_a_merge_finds_a_moved_base_and_refuses_another(xb):
    job_on("llama", lora=LORA)
    train(xb)

    Path("base").rename("moved")
    other = load("moved")
    other.lm_head.weight.data[-1] = 0
    other.save_pretrained("base")

    result = xb("export", "run", "out", "--merge")
    assert result.status == 2
    assert "--base" in result.err
    assert not Path("out").exists()

    export(xb, "run", "out", "--merge", "--base", "moved")
    staging_folders = list(Path().glob(".xb*"))
    assert not staging_folders


def test_a_merge_draws_a_random_base_again(xb):
    Path("text.txt").write_text(TEXT)
    write_job(data={"path": "text.txt"}, lora=LORA, checkpoint={"every_steps": 2})
    train(xb)
    export(xb, "run/checkpoints/step-00000002", "out", "--merge")
    assert compute_loss(load("out")) == pytest.approx(column("loss")[2], rel=1e-5)


def write_peft_adapter(**options):
    """Have PEFT save a random adapter for ./base in ./adapter, and return the base with that adapter loaded."""
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "down_proj"], **options)
    adapted = scattered(peft.get_peft_model(load("base"), config))
    adapted.save_pretrained("adapter")
    return peft.PeftModel.from_pretrained(load("base"), "adapter")


def test_training_goes_on_from_an_adapter_that_peft_wrote(xb):
    job_on("llama", lora={"adapter": "adapter"}, parallel={"tp": 2, "pp": 2})
    adapted = write_peft_adapter()
    train(xb)
    assert column("loss")[0] == pytest.approx(compute_loss(adapted), rel=1e-5)

    export(xb, "run", "out")
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert config["r"] == 2
    assert config["lora_alpha"] == 5
    assert sorted(config["target_modules"]) == ["down_proj", "q_proj"]

    assert "did not begin with the job's lora.adapter" in train(xb, "lora.adapter=out", status=2).err


def test_an_adapter_that_does_not_fit_is_refused(xb):
    job_on("llama", lora={"adapter": "adapter"})
    write_peft_adapter()
    assert "the adapter's is 2" in train(xb, "lora.rank=8", status=2).err

    wider = train(xb, "model.init=random", "model.config.hidden_size=64", status=2).err
    assert "The adapter was made for base, and the job's model is" in wider
    assert "no linear layer" in train(xb, "model.config.num_hidden_layers=1", status=2).err

    write_peft_adapter(use_dora=True)
    assert "not a plain LoRA" in train(xb, status=2).err


def test_export_overwrites_nothing(xb):
    write_job()
    assert "no complete checkpoint" in xb("export", "run", "out").err
    train(xb)
    assert "step-00000003" in xb("export", "run", "out", "--step", 2).err

    result = xb("export", "run", "run")
    assert result.status == 2
    assert "exists already" in result.err

    Path("empty").mkdir()
    export(xb, "run", "empty")
    assert os.stat("empty/model.safetensors").st_mode == os.stat("empty/config.json").st_mode


@pytest.mark.parametrize("tables", [{}, {"lora": {"rank": 8}}], ids=["full", "lora"])
def test_sample_says_what_the_run_learned(xb, tables):
    job_on("llama", train={"steps": 60, "global_batch_size": 1}, **tables)
    train(xb)
    result = xb("sample", "run", "abc", "--platform", "cpu")
    assert result.status == 0
    assert result.out == TEXT + "\n"

    def sample_at_random(seed):
        options = ["--platform", "cpu", "--temperature", 50, "--max-tokens", 9, "--seed", seed]
        return xb("sample", "run", "abc", *options).out

    first = sample_at_random(seed=1)
    assert sample_at_random(seed=1) == first
    assert sample_at_random(seed=2) != first
