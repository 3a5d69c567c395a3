"""The reference reads a source with the stock loaders, so `xb verify` fails a source that the job misreads."""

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
from tests.harness import wrap
from tests.jobs import exhaustive
from tests.reference import scattered
from tests.sources.folders import edit_json, edit_tensors, give_another_head, job_on, save_adapter, save_model
from tests.verify.command import FIXTURES, verify
from xbackend.modeling import loading


def assert_passes(result):
    """Assert that `xb verify` passed, against a reference that a stock loader had read."""
    assert result.status == 0, result.out + result.err
    assert "no stock loader" not in result.err


def assert_fails(result):
    assert result.status == 1, result.out + result.err
    assert "FAIL" in result.out


def fill_too_large(original, pieces, *arguments):
    """Take the place of one of the job's loaders, and make every value that it reads 10% too large."""
    pieces = list(pieces)
    original(pieces, *arguments)
    for piece in pieces:
        piece.view.mul_(1.1)


def misread_weights():
    wrap(loading, "fill_pretrained", fill_too_large)


def misread_adapter():
    wrap(loading, "fill_adapter", fill_too_large)


def assert_fails_if_misread(xb, monkeypatch, fault):
    """Inject `fault` into the workers, and into this process too, which runs the reference.

    A reference that used the job's loader would then share the fault, and the job would wrongly pass.
    """
    # Setting each loader to itself makes pytest restore it after the test.
    monkeypatch.setattr(loading, "fill_pretrained", loading.fill_pretrained)
    monkeypatch.setattr(loading, "fill_adapter", loading.fill_adapter)
    fault()

    assert_fails(verify(xb, "--steps", 1, fault=fault))


def random_flux_adapter(pipeline_folder):
    """Return the PEFT config and the random tensors of a LoRA for the pipeline's transformer."""
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(pipeline_folder / "transformer")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "to_v"])
    transformer.add_adapter(config)
    return config, peft.get_peft_model_state_dict(scattered(transformer))


def test_a_head_that_our_loader_threw_away_fails(xb, monkeypatch):
    save_model("qwen3")
    give_another_head()
    assert_passes(verify(xb, "--steps", 1))

    # Without this method, the job believes the config, which ties the head to the embedding.
    monkeypatch.setattr("xbackend.models.llama.spec.LlamaSpec.changes_by_weights", lambda *_: {}, raising=False)
    assert_fails(verify(xb, "--steps", 1))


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

    # The job now overlooks the adapter, and the reference does not.
    monkeypatch.setattr("xbackend.job.model._with_source_adapter", lambda file, model, weights: model)
    assert "FAIL" in verify(xb, "--steps", 1).out


@pytest.mark.parametrize(
    "name", ["wan", exhaustive("flux"), exhaustive("hidream"), exhaustive("cogvideox"), exhaustive("cogvideox-i2v")]
)
def test_a_diffusion_transformer_is_read_by_diffusers(xb, pipelines, monkeypatch, name):  # noqa: F811
    write_media_job(name, pipelines)
    # The tiny HiDream cannot be cut: its last caption projection has another width than the others.
    layers = 4 if name == "hidream" else 2

    assert_passes(verify(xb, "--layers", layers, "--steps", 1))
    assert_fails_if_misread(xb, monkeypatch, misread_weights)


@pytest.mark.exhaustive
def test_single_files_are_read_without_our_loader(xb, pipelines, monkeypatch):  # noqa: F811
    weights = load_file(pipelines("flux") / "transformer/diffusion_pytorch_model.safetensors")
    prefixed_weights = {f"model.diffusion_model.{name}": tensor for name, tensor in weights.items()}
    save_file(prefixed_weights, "dit.safetensors")

    config, adapter = random_flux_adapter(pipelines("flux"))
    diffusers.FluxPipeline.save_lora_weights("lora", adapter, transformer_lora_adapter_metadata=config.to_dict())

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
    config, adapter = random_flux_adapter(pipelines("flux"))
    tensors = {f"diffusion_model.{name}": tensor for name, tensor in adapter.items()}
    config.save_pretrained("lora")

    if scale_in == "config":
        file = "lora/adapter_model.safetensors"
    else:
        file = "lora.safetensors"
        for name in list(tensors):
            layer = name.rpartition(".lora_")[0]
            tensors[f"{layer}.alpha"] = torch.tensor(5.0)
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

    def change_one_number(tensors):
        name = "lm_head.weight" if "lm_head.weight" in tensors else max(tensors)
        tensors[name][3, 1] += 1
        return tensors

    edit_tensors(change_one_number)
    edit_tensors(change_one_number, "adapter/adapter_model.safetensors")
    Path("text.txt").write_text("one line of text among many\n" * 399 + "one line of text among MANY\n")

    error = verify(xb, *settings, "--against", "trace.json").err
    for difference in ("the starting weights differ", "the starting adapters differ", "the data's files differ"):
        assert difference in error


def test_a_trace_of_format_1_compares_with_a_new_one_of_the_same_model_and_no_other(xb):
    shutil.copytree(FIXTURES / "v1-pretrained", ".", dirs_exist_ok=True)
    assert json.loads(Path("trace.json").read_text())["trace_version"] == 1

    # The same rotary settings, in the spelling of newer releases of transformers.
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    edit_json("base/config.json", remove=["rope_theta", "rope_scaling"], rope_parameters=rope)
    assert_passes(verify(xb, "--against", "trace.json", "--record", "new.json"))
    assert xb("compare", "trace.json", "new.json").status == 0
    assert xb("compare", "new.json", "trace.json").status == 0

    result = verify(xb, "--against", "trace.json", "--set", "model.config.rope_theta=60.0")
    assert "rope_theta is 60.0 in one and 50.0 in the other" in result.err

    edit_tensors(lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    assert "the starting weights differ" in verify(xb, "--against", "trace.json").err
