"""An exported pipeline has its source's tokenizers, text encoders and settings as they were."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from diffusers import WanTransformer3DModel
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from tests.checkpoint import published
from tests.checkpoint.published import read_json, write_json
from tests.checkpoint.runs import read_saved_tensors, train
from tests.diffusion.outputs import (
    assert_sample_matches,
    samples_as_arrays,  # noqa: F401
    write_samples_as_arrays,
)
from tests.diffusion.pipelines import SAMPLE_SETTINGS, generate, load_pipeline, write_media_job


def read_files(folder):
    """Return the bytes of every file below `folder`, by its path from there."""
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder): file.read_bytes() for file in files}


def add_files_of_published_pipelines(folder):
    """Give a saved pipeline an older tokenizer's files, a licence, and a component that training does not use."""
    tokenizer = folder / "tokenizer"
    settings = read_json(tokenizer / "tokenizer_config.json")
    write_json(tokenizer / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    write_json(tokenizer / "special_tokens_map.json", {"eos_token": settings["eos_token"]})
    (tokenizer / "spiece.model").write_bytes(b"Only the slow tokenizer of transformers 4 reads it.")
    (folder / "LICENSE").write_text("Terms.")

    config = CLIPVisionConfig(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    CLIPVisionModelWithProjection(config).save_pretrained(folder / "image_encoder")

    index = read_json(folder / "model_index.json")
    index["tokenizer"] = ["transformers", "PreTrainedTokenizerFast"]
    index["image_encoder"] = ["transformers", "CLIPVisionModelWithProjection"]
    write_json(folder / "model_index.json", index)


def test_a_pipeline_keeps_its_sources_tokenizer_encoders_and_licence(xb, pipelines):
    shutil.copytree(pipelines("flux"), "source")
    add_files_of_published_pipelines(Path("source"))
    write_media_job("flux", pipelines, model={"source": "source"}, train={"steps": 1})
    train(xb)

    assert xb("export", "run", "out").status == 0
    for name in ("tokenizer", "text_encoder", "tokenizer_2", "image_encoder"):
        assert read_files(f"out/{name}") == read_files(f"source/{name}")
    assert read_json("out/model_index.json") == read_json("source/model_index.json")
    assert Path("out/LICENSE").read_text() == "Terms."
    assert load_pipeline("out").image_encoder is not None


@pytest.mark.exhaustive
def test_overridden_components_are_exported_for_both_transformers_4_and_5(xb, pipelines):
    published.write_bpe_tokenizer("tokenizer")
    components = {"tokenizer_4": "tokenizer", "text_encoder_4": "llama.safetensors"}
    shutil.copy(pipelines("hidream") / "text_encoder_4/model.safetensors", "llama.safetensors")
    config = {"text_encoder_4": {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}}
    write_media_job("hidream", pipelines, model={"components": components, "config": config}, train={"steps": 1})
    for caption in Path("media").glob("*.txt"):
        caption.write_text("x")  # The tiny encoder knows this letter's token.
    train(xb)

    assert xb("export", "run", "out").status == 0
    assert read_files("out/tokenizer_4") == read_files("tokenizer")
    assert read_json("out/model_index.json")["tokenizer_4"] == ["transformers", "PreTrainedTokenizerFast"]
    assert read_json("out/text_encoder_4/config.json")["rope_theta"] == 500000.0
    assert load_pipeline("out").text_encoder_4.config.rope_parameters["rope_theta"] == 500000.0


@pytest.mark.exhaustive
def test_a_cogvideox_export_renders_a_trained_size_beyond_its_sources_bounds(xb, pipelines):
    source_config = read_json(pipelines("cogvideox") / "transformer/config.json")
    width = 8 * source_config["sample_width"] + 32
    sample = SAMPLE_SETTINGS | {"prompts": "red"}
    write_media_job(
        "cogvideox", pipelines, data={"sizes": [f"{width}x32"]}, sample=sample, train={"steps": 1}, export={}
    )
    train(xb, fault=write_samples_as_arrays)

    pipeline = load_pipeline("run/exports/step-00000001")
    assert_sample_matches("run/samples/step-00000001/1.npy", generate(pipeline, "red", width=width, height=32))


@pytest.mark.exhaustive
def test_an_adapter_for_an_overridden_config_is_merged_or_exported_with_its_base(xb, pipelines):
    write_media_job(
        "wan",
        pipelines,
        model={"config": {"eps": 0.1}},
        lora={"rank": 2},
        sample=SAMPLE_SETTINGS | {"prompts": "red"},
        data={"sizes": ["48x48"]},
        export={},
    )
    train(xb, fault=write_samples_as_arrays)

    assert xb("export", "run", "adapter", "--format", "diffusers").status == 0
    pipeline = load_pipeline(pipelines("wan"))
    pipeline.transformer = WanTransformer3DModel.from_pretrained("run/exports/step-00000003")
    assert_sample_matches("run/samples/step-00000003/1.npy", generate(pipeline, "red"))

    pipeline.transformer = WanTransformer3DModel.from_pretrained("adapter/base")
    pipeline.load_lora_weights("adapter")
    assert_sample_matches("run/samples/step-00000003/1.npy", generate(pipeline, "red"))


@pytest.mark.exhaustive
def test_a_runs_samples_show_a_schedule_free_optimizers_average(xb, pipelines):
    optimizer = {"name": "schedulefreeadamw", "betas": [0.5, 0.99]}
    write_media_job(
        "wan",
        pipelines,
        optimizer=optimizer,
        sample=SAMPLE_SETTINGS | {"prompts": "red"},
        data={"sizes": ["48x48"]},
        train={"steps": 6},
        export={},
    )
    train(xb, fault=write_samples_as_arrays)

    pipeline = load_pipeline("run/exports/step-00000006")
    averaged = generate(pipeline, "red")
    assert_sample_matches("run/samples/step-00000006/1.npy", averaged)

    live = {name: tensor for name, tensor in read_saved_tensors().items() if name in pipeline.transformer.state_dict()}
    pipeline.transformer.load_state_dict(live)
    assert np.abs(generate(pipeline, "red") - averaged).max() > 2
