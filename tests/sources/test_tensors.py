"""A model's folder loads as it does in `from_pretrained`, and each of its tensors is either used or reported."""

import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch

from tests.checkpoint.runs import train
from tests.jobs import column, exhaustive
from tests.sources.folders import (
    TOKENS,
    assert_same_model,
    build_starting_model,
    check_findings,
    edit_json,
    edit_tensors,
    give_another_head,
    job_on,
    load_and_merge_adapter,
    load_job,
    load_with_transformers,
    loss_and_gradients,
    save_adapter,
    save_model,
    total_norm,
)
from xbackend.errors import InputError
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes

EMBEDDING = "model.embed_tokens.weight"


def assert_first_update_is(expected):
    """Require that the first update of ./run had the loss and the gradient norm of the model `expected`."""
    loss, gradients = loss_and_gradients(expected)
    assert column("loss")[0] == pytest.approx(loss, rel=1e-5)
    assert column("grad_norm")[0] == pytest.approx(total_norm(gradients).item(), rel=1e-5)


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_head_that_differs_from_its_tied_embedding_is_kept(xb, name):
    save_model(name)
    if name == "gpt2":
        edit_json("base/config.json", remove=["tie_word_embeddings"])
    give_another_head()
    assert_same_model(build_starting_model(), load_with_transformers())
    assert "lm_head.weight differs" in check_findings(xb)


def test_an_untied_head_is_trained_resumed_and_exported(xb):
    save_model("qwen3")
    give_another_head()
    train(xb, "train.steps=1", "optimizer.lr=0")
    assert_first_update_is(load_with_transformers())
    train(xb, "train.steps=2", "optimizer.lr=0")
    assert xb("export", "run", "out").status == 0
    assert_same_model(load_with_transformers("out"), load_with_transformers())


def with_head(tensors):
    """Add the tied head as a tensor of its own, in fp32."""
    return tensors | {"lm_head.weight": tensors[EMBEDDING].to(torch.float32)}


def without_embedding(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != EMBEDDING}


def in_bf16(tensors):
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


#: Other ways to store a tied model, each as a function of its usual tensors.
LAYOUTS = {
    "the head stored too": with_head,
    "the head in a wider type": lambda tensors: with_head(in_bf16(tensors)),
    "only the head": lambda tensors: without_embedding(with_head(tensors)),
    "no prefix": lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
    "a second prefix": lambda tensors: {f"model.{name}": tensor for name, tensor in tensors.items()},
    "rotary tables": lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_transformers_loads_silently_needs_no_warning(xb, layout):
    save_model("qwen3")
    edit_json("base/config.json", quantization_config=None)
    edit_tensors(LAYOUTS[layout])
    assert_same_model(build_starting_model(), load_with_transformers())
    assert check_findings(xb) == ""


def test_gpt2s_stored_masks_need_no_warning(xb):
    save_model("gpt2")
    edit_tensors(lambda tensors: tensors | {"transformer.h.0.attn.bias": torch.ones(1, 1, 32, 32)})
    assert check_findings(xb) == ""


@pytest.mark.parametrize(
    ("saved", "in_config", "unused"),
    [
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 2}, "model.layers.2.input_layernorm.weight"),
        ({"attention_bias": True}, {"attention_bias": False}, "model.layers.0.self_attn.k_proj.bias"),
    ],
)
def test_tensors_that_the_config_has_no_place_for_are_reported(xb, saved, in_config, unused):
    save_model(**saved)
    edit_json("base/config.json", **in_config)
    with collected_notes() as notes:
        assert_same_model(build_starting_model(), load_with_transformers())
    assert any(note.startswith("warning: ") and unused in note for note in notes)
    assert check_findings(xb).startswith("warning: ")
    assert unused in check_findings(xb)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_embedding, f"no weights for {EMBEDDING}"),
        (lambda tensors: tensors | {EMBEDDING: torch.ones(9, 32)}, "has the shape (9, 32)"),
        (lambda tensors: tensors | {EMBEDDING: torch.ones(259, 32, dtype=torch.int8)}, "quantized to I8"),
    ],
)
def test_xb_check_finds_weights_that_cannot_be_used(xb, change, message):
    save_model()
    edit_tensors(change)
    assert message in check_findings(xb)


def test_xb_check_finds_a_download_that_was_cut_short(xb):
    save_model()
    file = Path("base/model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    assert "Download or copy it again" in check_findings(xb)


def test_files_left_from_an_earlier_save_are_reported(xb):
    save_model()
    earlier = load_with_transformers()
    earlier.lm_head.weight.data.zero_()
    earlier.save_pretrained("earlier", max_shard_size="50KB")
    shutil.copytree("earlier", "base", dirs_exist_ok=True)
    assert_same_model(build_starting_model(), load_with_transformers())
    assert "weights that are not read: model-00001-of" in check_findings(xb)


def test_a_config_may_name_the_file_of_its_weights():
    save_model()
    shutil.copy("base/model.safetensors", "base/tuned.safetensors")
    edit_tensors(lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()}, "base/tuned.safetensors")
    edit_json("base/config.json", transformers_weights="tuned.safetensors")
    assert_same_model(build_starting_model(), load_with_transformers())


def test_a_mistral_that_lists_its_layers_has_a_window_in_those_alone(xb):
    save_model("mistral")
    edit_json("base/config.json", layer_types=["full_attention", "sliding_attention"])
    assert_same_model(build_starting_model(), load_with_transformers())
    train(xb, "train.steps=1")
    assert_first_update_is(load_with_transformers())


def test_a_source_that_has_bidirectional_attention_is_refused(xb):
    save_model()
    edit_json("base/config.json", is_causal=False)
    assert "is_causal = false" in check_findings(xb)


def test_tying_a_model_that_has_two_matrices_is_refused(xb):
    save_model()
    findings = check_findings(xb, "model.config.tie_word_embeddings=true")
    assert "error: model.config.tie_word_embeddings cannot apply" in findings


@pytest.mark.parametrize(("name", "targets"), [("llama", ["q_proj", "down_proj"]), ("gpt2", ["c_attn", "c_proj"])])
def test_an_adapter_beside_the_weights_is_merged_into_them(xb, name, targets):
    save_model(name)
    save_adapter("base", targets, use_rslora=name == "gpt2")
    assert_same_model(build_starting_model(), load_and_merge_adapter())
    assert "has an adapter beside its weights" in check_findings(xb)
    assert "not read" not in check_findings(xb)


@pytest.mark.parametrize(
    ("name", "targets"), [("gpt2", ["c_attn", "c_proj"]), exhaustive("llama", ["q_proj", "down_proj"])]
)
def test_each_rank_merges_its_own_share_and_the_export_has_the_adapter_once(xb, name, targets):
    save_model(name)
    save_adapter("base", targets)
    train(xb, "train.steps=1", "optimizer.lr=0", "parallel.tp=2")
    assert_first_update_is(load_and_merge_adapter())
    assert xb("export", "run", "out").status == 0
    assert_same_model(load_with_transformers("out"), load_and_merge_adapter())


def test_a_lora_job_trains_on_the_adapter_beside_the_weights(xb):
    save_model()
    shutil.copytree("base", "plain")
    save_adapter("base")
    job_on(lora={})
    expected = peft.PeftModel.from_pretrained(load_with_transformers("plain"), "base", is_trainable=True)
    assert_same_model(build_starting_model(), expected)
    assert "the adapter's is 2" in check_findings(xb, "lora.rank=8")

    job_on("plain")
    shutil.move("base", "adapted")
    shutil.copytree("plain", "base")
    save_adapter("other", ["v_proj"])
    assert "an adapter of its own" in check_findings(xb, "model.source=adapted", "lora.adapter=other")


@pytest.mark.exhaustive
def test_the_exports_of_a_lora_on_a_source_with_an_adapter_compute_what_was_trained(xb):
    save_model()
    save_adapter("base")
    job_on(lora={}, checkpoint={"every_steps": 2})
    train(xb)
    assert xb("export", "run", "tuned", "--step", 2).status == 0
    assert xb("export", "run", "whole", "--step", 2, "--merge").status == 0
    for model in (peft.AutoPeftModelForCausalLM.from_pretrained("tuned"), load_with_transformers("whole")):
        assert model(TOKENS, labels=TOKENS).loss.item() == pytest.approx(column("loss")[2], rel=1e-5)


def test_an_adapter_that_cannot_be_applied_is_an_error(xb):
    save_model()
    save_adapter()
    assert "adapter is an adapter. Set model.source to base" in check_findings(xb, "model.source=adapter")
    shutil.copy("adapter/adapter_config.json", "base")
    assert "would apply an adapter" in check_findings(xb)


def test_a_hub_model_is_read_as_a_folder_is(monkeypatch):
    save_model("qwen3")
    give_another_head()
    save_adapter("base")

    # The hub's cache has only the config at first, and a download brings the rest.
    snapshot = Path("hub/models--acme--tiny/snapshots", "0" * 40).absolute()
    snapshot.mkdir(parents=True)
    shutil.copy("base/config.json", snapshot)
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def download(name, allow_patterns):
        for pattern in allow_patterns:
            for file in Path("base").glob(pattern):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_model(build_starting_model("model.source=acme/tiny"), load_and_merge_adapter())


def test_a_run_from_format_1_keeps_its_tied_head_and_takes_no_adapter():
    save_model("qwen3")
    give_another_head()
    save_adapter("base", init_lora_weights="pissa")
    with pytest.raises(InputError, match="pissa"):
        resolve_model(load_job())

    model = resolve_model(replace(load_job(), began_in_format_1=True))
    assert model.config["tie_word_embeddings"]
    assert model.merged_adapter is None
