"""An export has its source's tokenizer and side files as they were, and special tokens that agree."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from xbackend.tasks.language.special_tokens import sync_config_token_ids, sync_eos_token_ids

from tests.checkpoint import published
from tests.checkpoint.exports import TEXT, contents, export, job_on, load, rewrite_as_format_1
from tests.checkpoint.published import read_json, write_json
from tests.checkpoint.runs import train
from tests.checkpoint.under_transformers4 import logits_of
from tests.jobs import CONFIGS, LORA, exhaustive, write_job
from xbackend.checkpoint import side_files

SIDE_FILES = ("LICENSE.txt", "USE_POLICY.md", "chat_template.jinja", "additional_chat_templates/tool_use.jinja")
STALE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "optimizer.pt", "README.md", "trainer_state.json")


def train_from(xb, source, tokenizer=None, **tables):
    """Train the model in the folder `source` for one update, by default with its own tokenizer."""
    write_job(model={"source": source, "config": None}, data={"tokenizer": tokenizer}, train={"steps": 1}, **tables)
    return train(xb)


def contents_without_model(folder):
    """Return the bytes of every file under `folder` by its path, except for the model's config and weights."""
    files = contents(folder)
    return {name: content for name, content in files.items() if name not in ("config.json", "model.safetensors")}


def start_and_end_tokens(folder):
    """Return the pair of start and end tokens as the config, the generation config and the tokenizer each state it."""
    pairs = []
    for stock_class in (AutoConfig, GenerationConfig, AutoTokenizer):
        loaded = stock_class.from_pretrained(folder)
        pairs.append((loaded.bos_token_id, loaded.eos_token_id))
    return pairs


def test_an_export_has_the_sources_side_files_unchanged_and_nothing_stale(xb):
    published.write_model("base", bos_token_id=1, eos_token_id=2)
    published.write_sentencepiece_tokenizer("base")
    write_json("base/generation_config.json", {"bos_token_id": 1, "eos_token_id": [2, 7]})
    Path("base/additional_chat_templates").mkdir()
    for name in SIDE_FILES:
        Path("base", name).write_text(f"{name}\r\n")
    expected = contents_without_model("base")

    for name in (*STALE_FILES, ".env", "notes.txt"):
        Path("base", name).write_text("{}")

    train_from(xb, "base")
    shutil.rmtree("base")
    export(xb, "run", "out")
    assert contents_without_model("out") == expected
    load("out")


def test_side_files_come_from_a_hub_names_download(xb, monkeypatch, tmp_path):
    """The files are copied in this process, since workers have read the hub's settings before the test starts."""
    commit = "a" * 40
    repository = tmp_path / "hub/models--acme--chat"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    published.write_chat_model(repository / "blobs")

    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(blob)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    patterns = (*side_files.TOKENIZER_FILES, *side_files.MODEL_FILES)
    folder = side_files.fetch_folder("acme/chat", patterns)
    side_files.copy_files(folder, patterns, Path("out"))
    assert contents("out") == contents_without_model(snapshot)
    assert not any(path.is_symlink() for path in Path("out").iterdir())


def train_lora_with(xb, config, **tables):
    """Train a LoRA on a published chat model in ./base, with `config` as the job's `model.config`."""
    published.write_chat_model("base")
    write_job(model={"source": "base", "config": config}, data={"tokenizer": None}, lora=LORA, **tables)
    train(xb)


def logits_with_adapter(base):
    """Return the logits of the stock model `base`, once PEFT has loaded the adapter in ./out onto it."""
    adapted = peft.PeftModel.from_pretrained(base, "out")
    return torch.tensor(logits_of(adapted))


def test_an_adapter_whose_run_changed_its_base_is_merged_or_has_that_base_beside_it(xb):
    train_lora_with(xb, {"rope_theta": 5.0}, export={})
    export(xb, "run", "out", "--format", "peft")
    assert contents_without_model("base").items() <= contents("out").items()
    assert peft.PeftConfig.from_pretrained("out").lora_alpha == LORA["alpha"]

    on_plain_source = logits_with_adapter(load("base"))
    config = AutoConfig.from_pretrained("base")
    config.rope_parameters["rope_theta"] = 5.0
    changed_base = AutoModelForCausalLM.from_pretrained("base", config=config)
    expected = logits_with_adapter(changed_base)
    assert not torch.allclose(on_plain_source, expected, atol=1e-3)

    (merged,) = Path("run/exports").glob("step-*")
    assert not (merged / "adapter_config.json").exists()
    for model in (load(merged), peft.AutoPeftModelForCausalLM.from_pretrained("out")):
        torch.testing.assert_close(torch.tensor(logits_of(model)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_overrides_that_leave_the_base_as_it_is_give_a_plain_adapter_even_without_the_source(xb):
    train_lora_with(xb, {"attention_dropout": 0.1, "eos_token_id": 3})
    export(xb, "run", "out")
    shutil.rmtree("base")
    export(xb, "run", "later")
    assert contents("later").keys() == contents("out").keys()
    assert Path("out/adapter_config.json").exists()
    assert not Path("out/config.json").exists()
    assert not Path("out/base").exists()


def test_beside_a_qwen2_config_another_tokenizer_reads_as_it_did_in_training(xb):
    published.write_bpe_tokenizer("other")
    write_job(model={"config": CONFIGS["qwen2"] | {"vocab_size": 300}}, data={"tokenizer": "other"}, train={"steps": 1})
    train(xb)
    export(xb, "run", "out")

    text = f"{published.TEXT} It's 1234567, e\u0301!"
    expected = AutoTokenizer.from_pretrained("other")
    for options in ({}, {"trust_remote_code": True}):
        exported = AutoTokenizer.from_pretrained("out", **options)
        assert exported.encode(text) == expected.encode(text)
        assert exported.get_vocab() == expected.get_vocab()


def generate_from(folder, prompt):
    """Return the token ids of `prompt` and its continuation, as stock transformers generates them."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    (tokens,) = load(folder).generate(**inputs, max_new_tokens=30)
    return tokens.tolist()


def test_stock_generate_and_xb_sample_stop_at_the_end_tokens(xb):
    Path("text.txt").write_text(TEXT)
    write_job(data={"path": "text.txt"}, train={"steps": 60, "global_batch_size": 1})
    train(xb)
    export(xb, "run", "out")
    assert start_and_end_tokens("out") == [(None, 0), (None, 0), (None, 0)]
    assert generate_from("out", "abc") == [*TEXT.encode(), 0]

    # A source's further end tokens hold for the next run too, which changes no weight.
    write_json("out/generation_config.json", {"eos_token_id": [0, ord("k"), ord("h")]})
    write_job(
        model={"source": "out", "config": None}, data={"tokenizer": None}, optimizer={"lr": 0}, train={"steps": 1}
    )
    train(xb, output="next")
    assert bytes(generate_from("out", "abc")) == b"abcdefgh"
    assert xb("sample", "next", "abc", "--platform", "cpu").out == "abcdefgh\n"


def test_with_another_tokenizer_the_end_tokens_carry_over_by_their_text(xb):
    published.write_chat_model("base")
    Path("base/chat_template.jinja").write_text("The source's, whose tokens the other lacks.")
    special = ["<|pad|>", "<|user|>", "<|end_of_turn|>", "<|other|>", "<|end_of_text|>", "<|begin|>"]
    published.write_bpe_tokenizer("other", special)

    train_from(xb, "base", tokenizer="other")
    export(xb, "run", "out")
    assert start_and_end_tokens("out") == [(5, 4), (5, [2, 4]), (5, 4)]
    assert GenerationConfig.from_pretrained("out").temperature == 0.6

    files = contents_without_model("out")
    del files["generation_config.json"]
    assert files == contents("other")


@pytest.mark.parametrize("tables", [{}, exhaustive({"lora": LORA})], ids=["full", "lora"])
def test_a_tokenizer_whose_class_only_its_own_model_tells_reads_the_same_in_the_export(xb, tables):
    """GPT-2's published tokenizer names no class, so transformers goes by the config.json beside it."""
    published.write_model("base")
    published.write_bpe_tokenizer("gpt2", ["<|begin|>", "<|other|>", "<|endoftext|>"])
    Path("gpt2/special_tokens_map.json").unlink()
    write_json("gpt2/tokenizer_config.json", {"model_max_length": 1024})
    write_json("gpt2/config.json", {"model_type": "gpt2"})

    train_from(xb, "base", tokenizer="gpt2", **tables)
    export(xb, "run", "out")

    original = AutoTokenizer.from_pretrained("gpt2")
    exported = AutoTokenizer.from_pretrained("out")
    assert exported.encode(published.TEXT) == original.encode(published.TEXT)
    assert exported.eos_token_id == 2
    assert GenerationConfig.from_pretrained("out").eos_token_id == 2
    assert contents("out")["tokenizer.json"] == contents("gpt2")["tokenizer.json"]


@pytest.mark.parametrize(
    ("generation_eos", "config_eos", "job_eos", "expected_generation", "expected_config"),
    [
        ([3, 1], 1, [], [3, 1], 1),
        ([3, 1], [1, 3], [], [3, 1], [1, 3]),
        (3, 3, [], [1, 3], 1),
        (50, 50, [], 1, 1),
        ([50, 60, 9000], 50, [], [1, 50, 60], 1),
        (1, [1, 50], [1, 50], [1, 50], [1, 50]),
        (None, None, [], 1, 1),
    ],
)
def test_the_end_tokens_are_the_tokenizers_and_those_that_someone_chose(
    generation_eos, config_eos, job_eos, expected_generation, expected_config
):
    """The tokenizer's end token is 1. Token 3 is another special one, 50 and 60 are ordinary, and 9000 is unknown."""
    published.write_bpe_tokenizer("tokenizer")
    tokenizer = AutoTokenizer.from_pretrained("tokenizer")

    generation = sync_eos_token_ids({"eos_token_id": generation_eos}, tokenizer, job_eos)
    eos = generation["eos_token_id"]
    assert eos == expected_generation

    eos_list = eos if isinstance(eos, list) else [eos]
    config = sync_config_token_ids({"eos_token_id": config_eos}, tokenizer, eos_list)
    assert config["eos_token_id"] == expected_config


@pytest.mark.exhaustive
def test_a_generation_config_that_transformers_passes_over_does_not_stop_an_export(xb):
    published.write_chat_model("base")
    Path("base/generation_config.json").write_text('{"eos_token_id": [1, 3],}')
    train_from(xb, "base")
    assert "generation_config.json is no JSON object" in xb("export", "run", "out").err
    assert load("out").generation_config.eos_token_id == load("base").generation_config.eos_token_id


@pytest.mark.parametrize("keeps_source", [True, exhaustive(False)])
def test_a_checkpoint_of_the_first_format_exports_its_sources_files_or_a_portable_tokenizer(xb, keeps_source):
    published.write_chat_model("base")
    Path("base/LICENSE").write_text("Terms.")
    expected = contents_without_model("base")
    train_from(xb, "base")
    rewrite_as_format_1("run/checkpoints/step-00000001")
    if not keeps_source:
        shutil.rmtree("base")

    export(xb, "run", "out")
    assert start_and_end_tokens("out") == [(0, 1), (0, [1, 3]), (0, 1)]
    if keeps_source:
        assert contents_without_model("out") == expected

    settings = read_json("out/tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<|user|>"]


def test_a_merge_and_a_sample_refuse_a_base_with_two_rows_edited(xb):
    job_on("llama", lora=LORA)
    train(xb)

    base = AutoModelForCausalLM.from_pretrained("base")
    with torch.no_grad():
        base.lm_head.weight[5:7] = 0
    base.save_pretrained("base")

    for command in (("export", "run", "out", "--merge"), ("sample", "run", "abc", "--platform", "cpu")):
        result = xb(*command)
        assert result.status == 2
        assert "does not hold the weights that this adapter was trained on" in result.err
    assert not Path("out").exists()
