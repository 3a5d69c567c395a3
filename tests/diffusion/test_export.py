"""What was trained loads in stock diffusers, and generates there what it generates here."""

import re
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

from tests.checkpoint.runs import assert_identical, read_saved_tensors, steps_saved, train
from tests.diffusion.outputs import (
    assert_sample_matches,
    lora_products,
    samples_as_arrays,  # noqa: F401
    trained_weights,
    write_samples_as_arrays,
)
from tests.diffusion.pipelines import SAMPLE_SETTINGS, generate, load_pipeline, stock_pipeline, write_media_job
from tests.jobs import column, exhaustive, read_metrics

LAST_EXPORT = "run/exports/step-00000003"
LAST_SAMPLE = "run/samples/step-00000003/1.npy"

#: Prints a tensor of the pipeline in argv[1], in a process that cannot import xbackend.
LOAD_WITHOUT_XBACKEND = """
import sys
sys.modules["xbackend"] = None
import diffusers
pipeline = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])
print(pipeline.transformer.proj_out.bias.tolist())
"""


def run_successfully(xb, *arguments):
    result = xb(*arguments)
    assert result.status == 0, result.err


def first_frame_for(name):
    """Return the file that a sample of the model `name` starts from, if it takes one."""
    return "first.png" if "i2v" in name else None


def sample_from_run(xb, prompt, image):
    """Run `xb sample` on ./run, which writes ./sample.npy."""
    options = ["--image", image] if image else []
    run_successfully(xb, "sample", "run", prompt, "--platform", "cpu", *options)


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
    image = first_frame_for(name)
    # HiDream's layout has two replicas, so three prompts take two passes, and one replica idles in the second.
    prompts = ["red", "a cat", "blue"] if name == "hidream" else ["red"]
    sample = SAMPLE_SETTINGS | {"prompts": prompts, "images": image}
    write_media_job(name, pipelines, sample=sample, parallel=layout, data={"sizes": ["48x48"]}, export={})
    train(xb, devices=devices, fault=write_samples_as_arrays)

    pipeline = load_pipeline(LAST_EXPORT)
    assert_identical(pipeline.transformer.state_dict(), trained_weights())
    expected = {prompt: generate(pipeline, prompt, image) for prompt in prompts}
    for number, prompt in enumerate(prompts, 1):
        assert_sample_matches(f"run/samples/step-00000003/{number}.npy", expected[prompt])

    last_prompt = prompts[-1]
    sample_from_run(xb, last_prompt, image)
    assert_sample_matches("sample.npy", expected[last_prompt])

    untrained = generate(load_pipeline(pipelines(name)), last_prompt, image)
    assert np.abs(untrained - expected[last_prompt]).max() > 10


def test_an_export_holds_the_live_or_the_averaged_weights_and_loads_without_xbackend(xb, pipelines):
    write_media_job("cogvideox", pipelines, ema={"warmup": False}, parallel={"zero": 2}, export={"every_steps": 2})
    train(xb, devices=2)
    assert sorted(path.name for path in Path("run/exports").iterdir()) == ["step-00000002", "step-00000003"]
    assert steps_saved() == [3]

    run_successfully(xb, "export", "run", "average", "--ema", "--bare", "--shard-size", "300KB")
    model, loading_info = diffusers.CogVideoXTransformer3DModel.from_pretrained("average", output_loading_info=True)
    assert not any(loading_info.values())
    average = {
        name.removeprefix("ema."): tensor for name, tensor in read_saved_tensors().items() if name.startswith("ema.")
    }
    assert_identical(model.state_dict(), average)

    printed = subprocess.check_output([sys.executable, "-c", LOAD_WITHOUT_XBACKEND, LAST_EXPORT], timeout=120)
    assert printed.decode().strip() == str(read_saved_tensors()["proj_out.bias"].tolist())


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
    image = first_frame_for(name)
    write_media_job(name, pipelines, lora=lora, sample=SAMPLE_SETTINGS | {"prompts": "red", "images": image})
    train(xb, fault=write_samples_as_arrays)
    run_successfully(xb, "export", "run", "adapter")

    pipeline = load_pipeline(pipelines(name))
    without_adapter = generate(pipeline, "red", image)
    pipeline.load_lora_weights("adapter", adapter_name="default")
    loaded = peft.get_peft_model_state_dict(pipeline.transformer)
    with_prefix = {f"transformer.{key}": tensor for key, tensor in loaded.items()}
    assert_identical(with_prefix, load_file("adapter/pytorch_lora_weights.safetensors"))

    with_adapter = generate(pipeline, "red", image)
    assert np.abs(with_adapter - without_adapter).max() > 5
    assert_sample_matches(LAST_SAMPLE, with_adapter)

    run_successfully(xb, "export", "run", "merged", "--merge")
    assert_sample_matches(LAST_SAMPLE, generate(load_pipeline("merged"), "red", image))

    sample_from_run(xb, "red", image)
    assert_sample_matches("sample.npy", with_adapter)


# The export multiplies B by alpha / rank. Only a power of two leaves the loss the same to the bit.
@pytest.mark.parametrize("alpha", [exhaustive(2), 8])
def test_the_comfyui_form_has_its_keys_and_scale_and_can_be_trained_on(xb, pipelines, alpha):
    rank = 2
    evaluation = {"path": "media", "at_start": True, "noise_levels": [0.5]}
    write_media_job(
        "hidream", pipelines, lora={"rank": rank, "alpha": alpha}, eval=evaluation, export={"format": "comfyui"}
    )
    train(xb)

    file = f"{LAST_EXPORT}/comfyui_lora.safetensors"
    exported = load_file(file)
    trained = {f"diffusion_model.{name}": tensor for name, tensor in trained_weights().items()}
    assert exported.keys() == trained.keys()
    scaled_products = {layer: alpha / rank * product for layer, product in lora_products(trained).items()}
    torch.testing.assert_close(lora_products(exported), scaled_products)

    layer = "diffusion_model.double_stream_blocks.0.block.attn1.to_q"
    assert exported[f"{layer}.lora_A.weight"].shape == (rank, 24)
    assert exported[f"{layer}.lora_B.weight"].shape == (24, rank)

    write_media_job("hidream", pipelines, lora={"adapter": file}, eval=evaluation, train={"steps": 1})
    train(xb, output="next")
    assert column("initial_eval_loss", "next")[0] == read_metrics()[-1]["eval_loss"]


@pytest.mark.exhaustive
def test_wans_comfyui_form_has_the_original_names_which_diffusers_and_xb_read_back(xb, pipelines):
    sample = SAMPLE_SETTINGS | {"prompts": "red"}
    write_media_job("wan", pipelines, lora={"rank": 2}, sample=sample, export={"format": "comfyui"})
    train(xb, fault=write_samples_as_arrays)

    file = f"{LAST_EXPORT}/comfyui_lora.safetensors"
    tensor_name = re.compile(r"diffusion_model\.blocks\.\d\.(?P<layer>.+)\.lora_[AB]\.weight")
    layers = {tensor_name.fullmatch(name)["layer"] for name in load_file(file)}
    expected_layers = {"ffn.0", "ffn.2"}
    for projection in "qkvo":
        expected_layers |= {f"self_attn.{projection}", f"cross_attn.{projection}"}
    assert layers == expected_layers

    pipeline = load_pipeline(pipelines("wan"))
    pipeline.load_lora_weights(load_file(file))
    assert_sample_matches(LAST_SAMPLE, generate(pipeline, "red"))

    write_media_job("wan", pipelines, lora={"adapter": file}, optimizer={"lr": 0}, train={"steps": 1})
    train(xb, output="next")
    assert_identical(trained_weights("next"), trained_weights())


def test_an_adapter_records_its_base_and_another_is_refused_by_name(xb, pipelines):
    write_media_job("cogvideox", pipelines, lora={"rank": 2, "alpha": 5}, export={})
    train(xb)
    shutil.copytree(LAST_EXPORT, "adapter")
    with safe_open("adapter/pytorch_lora_weights.safetensors", "pt") as file:
        recorded = [file.metadata()[key] for key in ("base_model", "base_width", "base_depth", "rank", "alpha")]
    assert recorded == [str(pipelines("cogvideox")), "64", "4", "2", "5.0"]

    stock_pipeline("cogvideox", num_attention_heads=2).save_pretrained("narrow")
    write_media_job("cogvideox", pipelines, lora={"adapter": "adapter"}, model={"source": "narrow"})
    error = train(xb, output="other", status=2).err
    assert f"made for {pipelines('cogvideox')} (width 64, depth 4)" in error
    assert "narrow (width 32, depth 4)" in error
