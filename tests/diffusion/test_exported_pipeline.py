"""An exported pipeline has its source's tokenizers, text encoders and settings as they were."""

import shutil
from pathlib import Path

import pytest
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from tests.checkpoint import published
from tests.checkpoint.published import read_json, write_json
from tests.checkpoint.runs import train
from tests.checkpoint.test_side_files import contents
from tests.diffusion.pipelines import load_pipeline, write_media_job


def test_a_pipeline_keeps_its_sources_tokenizer_encoders_and_licence(xb, pipelines):
    shutil.copytree(pipelines("flux"), "source")
    settings = read_json("source/tokenizer/tokenizer_config.json")
    write_json("source/tokenizer/tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    write_json("source/tokenizer/special_tokens_map.json", {"eos_token": settings["eos_token"]})
    Path("source/tokenizer/spiece.model").write_bytes(b"Only the slow tokenizer of transformers 4 reads it.")
    Path("source/LICENSE").write_text("Terms.")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes)).save_pretrained("source/image_encoder")
    index = read_json("source/model_index.json")
    index |= {"tokenizer": ["transformers", "PreTrainedTokenizerFast"]}
    index |= {"image_encoder": ["transformers", "CLIPVisionModelWithProjection"]}
    write_json("source/model_index.json", index)
    write_media_job("flux", pipelines, model={"source": "source"}, train={"steps": 1})
    train(xb)
    assert xb("export", "run", "out").status == 0
    for name in ("tokenizer", "text_encoder", "tokenizer_2", "image_encoder"):
        assert contents(f"out/{name}") == contents(f"source/{name}")
    assert read_json("out/model_index.json") == read_json("source/model_index.json")
    assert Path("out/LICENSE").read_text() == "Terms."
    assert load_pipeline("out").image_encoder is not None


@pytest.mark.exhaustive
def test_components_from_places_of_their_own_are_written_as_both_versions_of_transformers_read_them(xb, pipelines):
    published.write_bpe_tokenizer("tokenizer")
    components = {"tokenizer_4": "tokenizer", "text_encoder_4": "llama.safetensors"}
    shutil.copy(pipelines("hidream") / "text_encoder_4/model.safetensors", "llama.safetensors")
    config = {"text_encoder_4": {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}}
    write_media_job("hidream", pipelines, model={"components": components, "config": config}, train={"steps": 1})
    for caption in Path("media").glob("*.txt"):
        caption.write_text("x")  # Which has a token that the tiny encoder knows.
    train(xb)
    assert xb("export", "run", "out").status == 0
    assert contents("out/tokenizer_4") == contents("tokenizer")
    assert read_json("out/model_index.json")["tokenizer_4"] == ["transformers", "PreTrainedTokenizerFast"]
    assert read_json("out/text_encoder_4/config.json")["rope_theta"] == 500000.0
    assert load_pipeline("out").text_encoder_4.config.rope_parameters["rope_theta"] == 500000.0
