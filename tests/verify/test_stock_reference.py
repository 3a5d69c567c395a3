"""The reference reads a source with the stock loaders, so a source that we misread fails."""

import json
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.runs import train
from tests.diffusion.conftest import pipelines  # noqa: F401
from tests.diffusion.pipelines import write_media_job
from tests.harness import run_with_fault, wrap
from tests.jobs import exhaustive
from tests.reference import scattered
from tests.sources.folders import edit_json, edit_tensors, give_another_head, job_on, save_adapter, save_model
from xbackend.modeling import loading as setup

FIXTURES = Path(__file__).parent / "fixtures"


def verify(xb, *options, fault=None):
    with run_with_fault(fault):
        return xb("verify", "job.toml", "--platform", "cpu", *options)


def assert_passes(result):
    assert result.status == 0, result.out + result.err
    assert "no stock loader" not in result.err


def test_a_head_that_our_loader_threw_away_fails(xb, monkeypatch):
    save_model("qwen3")
    give_another_head()
    assert_passes(verify(xb, "--steps", 1))
    monkeypatch.setattr("xbackend.models.llama.spec.LlamaSpec.changes_by_weights", lambda *_: {}, raising=False)
    result = verify(xb, "--steps", 1)
    assert (result.status, "FAIL" in result.out) == (1, True), result.out + result.err


def misread(module, name):
    def fill(original, pieces, *arguments):
        pieces = list(pieces)
        original(pieces, *arguments)
        for piece in pieces:
            piece.view.mul_(1.1)

    wrap(module, name, fill)


def misread_weights():
    misread(setup, "fill_pretrained")


def misread_adapter():
    misread(setup, "fill_adapter")


def assert_fails_if_misread(xb, monkeypatch, fault):
    """The fault is in this process too, which makes the reference."""
    for name in ("fill_pretrained", "fill_adapter"):
        monkeypatch.setattr(setup, name, getattr(setup, name))
    fault()
    result = verify(xb, "--steps", 1, fault=fault)
    assert (result.status, "FAIL" in result.out) == (1, True), result.out + result.err


def test_an_adapter_is_read_by_peft(xb, monkeypatch):
    save_model()
    save_adapter(lora_dropout=0.5)
    job_on(lora={"adapter": "adapter"}, config={"rope_theta": 50.0})
    assert_passes(verify(xb, "--layers", 1))
    assert_fails_if_misread(xb, monkeypatch, misread_adapter)


@pytest.mark.parametrize(
    "tables", [{}, exhaustive({"lora": {}}), exhaustive({"train": {"precision": "bf16"}})], ids=str
)
def test_an_adapter_beside_the_weights_is_applied_by_transformers(xb, monkeypatch, tables):
    save_model()
    save_adapter("base")
    job_on(**tables)
    result = verify(xb, "--layers", 1, "--record", "trace.json")
    assert_passes(result)
    assert "left unused" not in result.err
    monkeypatch.setattr("xbackend.job.model._with_source_adapter", lambda file, model, weights: model)
    assert "FAIL" in verify(xb, "--steps", 1).out


@pytest.mark.parametrize("name", ["wan", *map(exhaustive, ["flux", "hidream", "cogvideox", "cogvideox-i2v"])])
def test_a_diffusion_transformer_is_read_by_diffusers(xb, pipelines, monkeypatch, name):  # noqa: F811
    write_media_job(name, pipelines)
    # The tiny HiDream cannot be cut: its last caption projection has another width than the others.
    assert_passes(verify(xb, "--layers", 4 if name == "hidream" else 2, "--steps", 1))
    assert_fails_if_misread(xb, monkeypatch, misread_weights)


@pytest.mark.exhaustive
def test_single_files_are_read_without_our_loader(xb, pipelines, monkeypatch):  # noqa: F811
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(pipelines("flux") / "transformer")
    tensors = load_file(pipelines("flux") / "transformer/diffusion_pytorch_model.safetensors")
    save_file({f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}, "dit.safetensors")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "to_v"])
    transformer.add_adapter(config)
    layers = peft.get_peft_model_state_dict(scattered(transformer))
    diffusers.FluxPipeline.save_lora_weights("lora", layers, transformer_lora_adapter_metadata=config.to_dict())
    model = {"components": {"transformer": "dit.safetensors"}}
    write_media_job("flux", pipelines, model=model, lora={"adapter": "lora"})
    assert_passes(verify(xb, "--layers", 2, "--steps", 1))
    assert_fails_if_misread(xb, monkeypatch, misread_adapter)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["diffusers", "comfyui"])
def test_an_exported_adapter_with_a_folded_scale_is_read_without_our_loader(xb, pipelines, monkeypatch, form):  # noqa: F811
    lora = {"rank": 3, "alpha": 20, "rslora": True}
    write_media_job("wan", pipelines, lora=lora, train={"steps": 1}, export={"format": form})
    train(xb)
    write_media_job("wan", pipelines, lora={"adapter": "run/exports/step-00000001"})
    assert_passes(verify(xb, "--layers", 2, "--steps", 1))
    assert_fails_if_misread(xb, monkeypatch, misread_adapter)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale_in", ["tensors", "config"])
def test_another_trainers_adapter_in_comfyuis_form_is_read_without_our_loader(xb, pipelines, monkeypatch, scale_in):  # noqa: F811
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(pipelines("flux") / "transformer")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "to_v"])
    transformer.add_adapter(config)
    layers = peft.get_peft_model_state_dict(scattered(transformer))
    tensors = {f"diffusion_model.{name}": tensor for name, tensor in layers.items()}
    config.save_pretrained("lora")
    file = "lora/adapter_model.safetensors"
    if scale_in == "tensors":
        file = "lora.safetensors"
        tensors |= {f"{name.rsplit('.', 2)[0]}.alpha": torch.tensor(5.0) for name in tensors}
    save_file(tensors, file)
    write_media_job("flux", pipelines, lora={"adapter": file})
    assert_passes(verify(xb, "--layers", 2, "--steps", 1))
    assert_fails_if_misread(xb, monkeypatch, misread_adapter)


def test_a_trace_refuses_weights_an_adapter_or_data_that_differ_in_any_byte(xb):
    save_model()
    save_adapter()
    job_on(lora={"adapter": "adapter"})
    Path("text.txt").write_text("one line of text among many\n" * 400)
    settings = ("--set", "data.shuffle=false")
    assert_passes(verify(xb, *settings, "--steps", 1, "--record", "trace.json"))

    def one_number_changed(tensors):
        name = "lm_head.weight" if "lm_head.weight" in tensors else max(tensors)
        tensors[name][3, 1] += 1
        return tensors

    edit_tensors(one_number_changed)
    edit_tensors(one_number_changed, "adapter/adapter_model.safetensors")
    Path("text.txt").write_text("one line of text among many\n" * 399 + "one line of text among MANY\n")
    error = verify(xb, *settings, "--against", "trace.json").err
    for difference in ("the starting weights differ", "the starting adapters differ", "the data's files differ"):
        assert difference in error


def test_a_trace_of_format_1_compares_with_a_new_one_of_the_same_model_and_no_other(xb):
    shutil.copytree(FIXTURES / "v1-pretrained", ".", dirs_exist_ok=True)
    assert json.loads(Path("trace.json").read_text())["trace_version"] == 1
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    edit_json("base/config.json", remove=["rope_theta", "rope_scaling"], rope_parameters=rope)
    assert_passes(verify(xb, "--against", "trace.json", "--record", "new.json"))
    assert xb("compare", "trace.json", "new.json").status == 0
    assert xb("compare", "new.json", "trace.json").status == 0
    result = verify(xb, "--against", "trace.json", "--set", "model.config.rope_theta=60.0")
    assert "rope_theta is 60.0 in one and 50.0 in the other" in result.err
    edit_tensors(lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    assert "the starting weights differ" in verify(xb, "--against", "trace.json").err
