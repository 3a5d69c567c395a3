"""What was trained loads in stock diffusers, and generates there what it generates here."""

import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.checkpoint.runs import assert_identical, steps_saved, stored, train
from tests.diffusion.pipelines import LOOK, generate, load_pipeline, stock_pipeline, write_media_job
from tests.diffusion.test_adapter_strength import products
from tests.jobs import column, exhaustive
from xbackend.diffusion import generate as writing


def keep_frames():
    """Samples are written as arrays, since a codec would blur what is compared."""

    def write(path, frames, fps):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path.with_suffix(".npy"), frames)

    writing.write_media = write


@pytest.fixture(autouse=True)
def _frames_as_arrays(monkeypatch):
    monkeypatch.setattr(writing, "write_media", writing.write_media)
    keep_frames()


def run(xb, *arguments):
    result = xb(*arguments)
    assert result.status == 0, result.err
    return result


def assert_shows(path, expected):
    assert np.abs(np.load(path) - expected).max() < 0.6  # Rounded to whole levels.


@pytest.mark.parametrize(
    ("name", "devices", "layout"),
    [
        ("cogvideox", 4, {"tp": 2, "cp": 2}),
        ("cogvideox-i2v", 2, {"engine": "deepspeed", "zero": 3}),
        exhaustive("cogvideox-2b", 2, {"pp": 2, "virtual_stages": 2}),
        exhaustive("cogvideox-5b-i2v", 2, {"engine": "deepspeed", "pp": 2}),
        ("hidream", 4, {"engine": "mesh", "pp": 2}),
        ("flux", 2, {"cp": 2}),
        exhaustive("flux-schnell", 1, {}),
        ("wan", 2, {"engine": "deepspeed", "zero": 3}),
    ],
    ids=str,
)
def test_the_stock_pipeline_generates_what_the_run_and_xb_sample_do(xb, pipelines, name, devices, layout):
    image, prompts = "first.png" if "i2v" in name else None, ["red", "a cat", "blue"][: 1 + 2 * (name == "hidream")]
    sample = LOOK | {"prompts": prompts, "images": image}
    write_media_job(name, pipelines, sample=sample, parallel=layout, data={"sizes": ["48x48"]}, export={})
    train(xb, devices=devices, fault=keep_frames)
    pipeline = load_pipeline("run/exports/step-00000003")
    trained = {key: tensor for key, tensor in stored().items() if not key.startswith("optimizer.")}
    assert_identical(pipeline.transformer.state_dict(), trained)
    for number, prompt in enumerate(prompts, 1):
        assert_shows(f"run/samples/step-00000003/{number}.npy", expected := generate(pipeline, prompt, image))
    run(xb, "sample", "run", prompt, "--platform", "cpu", *(("--image", image) if image else ()))
    assert_shows("sample.npy", expected)
    assert np.abs(generate(load_pipeline(pipelines(name)), prompt, image) - expected).max() > 10


def test_an_export_holds_the_live_or_the_averaged_weights_and_loads_without_xbackend(xb, pipelines):
    write_media_job("cogvideox", pipelines, ema={"warmup": False}, parallel={"zero": 2}, export={"every_steps": 2})
    train(xb, devices=2)
    assert (sorted(path.name for path in Path("run/exports").iterdir()), steps_saved()) == (
        ["step-00000002", "step-00000003"],
        [3],
    )
    run(xb, "export", "run", "average", "--ema", "--bare", "--shard-size", "300KB")
    model, report = diffusers.CogVideoXTransformer3DModel.from_pretrained("average", output_loading_info=True)
    assert not any(report.values())
    assert_identical(model.state_dict(), {k[4:]: tensor for k, tensor in stored().items() if k.startswith("ema.")})
    script = "import sys; sys.modules['xbackend'] = None; import diffusers; "
    script += "print(diffusers.DiffusionPipeline.from_pretrained(sys.argv[1]).transformer.proj_out.bias.tolist())"
    loaded = subprocess.check_output([sys.executable, "-c", script, "run/exports/step-00000003"], timeout=120)
    assert loaded.decode().strip() == str(stored()["proj_out.bias"].tolist())


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("cogvideox", {"rank": 128, "alpha": 64}),
        exhaustive("cogvideox-i2v", {"rank": 4, "rslora": True, "targets": ["1.attn1.to_q", "ff.net.2"]}),
        ("hidream", {"rank": 2, "alpha": 7}),
        exhaustive("flux", {"rank": 2, "alpha": 7}),
        exhaustive("wan", {"rank": 2, "alpha": 7}),
    ],
    ids=str,
)
def test_an_adapter_loads_whole_and_at_the_trainers_strength(xb, pipelines, name, lora):
    image = "first.png" if "i2v" in name else None
    write_media_job(name, pipelines, lora=lora, sample=LOOK | {"prompts": "red", "images": image})
    train(xb, fault=keep_frames)
    run(xb, "export", "run", "adapter")
    pipeline = load_pipeline(pipelines(name))
    before = generate(pipeline, "red", image)
    pipeline.load_lora_weights("adapter", adapter_name="default")
    loaded = {f"transformer.{k}": v for k, v in peft.get_peft_model_state_dict(pipeline.transformer).items()}
    assert_identical(loaded, load_file("adapter/pytorch_lora_weights.safetensors"))
    after = generate(pipeline, "red", image)
    assert np.abs(after - before).max() > 5
    assert_shows("run/samples/step-00000003/1.npy", after)
    run(xb, "export", "run", "merged", "--merge")
    assert_shows("run/samples/step-00000003/1.npy", generate(load_pipeline("merged"), "red", image))
    run(xb, "sample", "run", "red", "--platform", "cpu", *(("--image", image) if image else ()))
    assert_shows("sample.npy", after)


@pytest.mark.parametrize("alpha", [exhaustive(2), 7])
def test_the_comfyui_form_has_its_keys_and_scale_and_can_be_trained_on(xb, pipelines, alpha):
    lora, at_start = {"rank": 2, "alpha": alpha}, {"path": "media", "at_start": True, "noise_levels": [0.5]}
    write_media_job("hidream", pipelines, lora=lora, eval=at_start, export={"format": "comfyui"})
    train(xb)
    file = Path("run/exports/step-00000003/comfyui_lora.safetensors")
    tensors, layer = load_file(file), "diffusion_model.double_stream_blocks.0.block.attn1.to_q"
    trained = {f"diffusion_model.{key}": tensor for key, tensor in stored().items() if "optimizer." not in key}
    assert tensors.keys() == trained.keys()
    torch.testing.assert_close(products(tensors), {key: alpha / 2 * x for key, x in products(trained).items()})
    assert (tensors[f"{layer}.lora_A.weight"].shape, tensors[f"{layer}.lora_B.weight"].shape) == ((2, 24), (24, 2))
    write_media_job("hidream", pipelines, lora={"adapter": str(file)}, eval=at_start, train={"steps": 1})
    train(xb, output="next")
    last = Path("run/metrics.jsonl").read_text().splitlines()[-1]
    assert f'"eval_loss": {column("initial_eval_loss", "next")[0]}' in last


@pytest.mark.exhaustive
def test_wans_comfyui_form_has_the_original_names_which_diffusers_and_xb_read_back(xb, pipelines):
    write_media_job("wan", pipelines, lora={"rank": 2}, sample=LOOK | {"prompts": "red"}, export={"format": "comfyui"})
    train(xb, fault=keep_frames)
    file = Path("run/exports/step-00000003/comfyui_lora.safetensors")
    layers = {name.removeprefix("diffusion_model.blocks.")[2:].rsplit(".", 2)[0] for name in load_file(file)}
    assert layers == {"ffn.0", "ffn.2", *(f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo")}
    (pipeline := load_pipeline(pipelines("wan"))).load_lora_weights(load_file(file))
    assert_shows("run/samples/step-00000003/1.npy", generate(pipeline, "red"))
    write_media_job("wan", pipelines, lora={"adapter": str(file)}, optimizer={"lr": 0}, train={"steps": 1})
    train(xb, output="next")
    assert all(torch.equal(tensor, stored()[key]) for key, tensor in stored("next").items() if key.startswith("blocks"))


def test_an_adapter_records_its_base_and_another_is_refused_by_name(xb, pipelines):
    write_media_job("cogvideox", pipelines, lora={"rank": 2, "alpha": 5}, export={})
    train(xb)
    shutil.copytree("run/exports/step-00000003", "adapter")
    with safe_open("adapter/pytorch_lora_weights.safetensors", "pt") as file:
        recorded = [file.metadata()[key] for key in ("base_model", "base_width", "base_depth", "rank", "alpha")]
    assert recorded == [str(pipelines("cogvideox")), "64", "4", "2", "5.0"]
    stock_pipeline("cogvideox", num_attention_heads=2).save_pretrained("narrow")
    write_media_job("cogvideox", pipelines, lora={"adapter": "adapter"}, model={"source": "narrow"})
    error = train(xb, output="other", status=2).err
    assert f"made for {pipelines('cogvideox')} (width 64, depth 4)" in error
    assert "narrow (width 32, depth 4)" in error
