"""A diffusion job goes from files to updates: it encodes, evaluates, samples and resumes."""

import os
import shutil
from pathlib import Path

import av
import bitsandbytes
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from tests.checkpoint.runs import assert_identical, read_saved_tensors, train
from tests.data.media.files import write_video
from tests.diffusion.pipelines import CAPTIONS, load_pipeline, run_check, write_media_job
from tests.diffusion.stock import WORDS
from tests.harness import run_with_fault, wrap
from tests.jobs import LORA, column, exhaustive, read_metrics
from xbackend.diffusion import cache_filling
from xbackend.diffusion.components import Components


def prepare(xb, *options, fault=None, status=0):
    """Run `xb prepare` on ./job.toml. `fault` is called in each rank before it starts."""
    with run_with_fault(fault):
        result = xb("prepare", "job.toml", "--platform", "cpu", *options)
    assert result.status == status, result.err
    return result


def cached(kind):
    """Return every cached tensor of a kind, which is "latents" or "captions"."""
    return [load_file(path)["values"] for path in sorted(Path("cache/media", kind).glob("*/*.safetensors"))]


def contains_tensor(expected, entries):
    return any(entry.shape == expected.shape and torch.allclose(entry, expected, atol=1e-5) for entry in entries)


def stock_posterior(pipeline, pixels):
    posterior = pipeline.vae.encode(pixels).latent_dist
    return torch.cat([posterior.mean, posterior.std])


def stock_cogvideox_entries(pipeline):
    """Return the posterior of media/0.mov and the embeddings of its caption, laid out as the cache has them."""
    with av.open("media/0.mov") as video:
        frames = [frame.to_image() for frame in video.decode(video=0)]
    posterior = stock_posterior(pipeline, pipeline.video_processor.preprocess_video(frames))

    embeddings, _ = pipeline.encode_prompt("red", do_classifier_free_guidance=False, max_sequence_length=WORDS)
    return posterior.transpose(1, 2), list(embeddings)


def stock_hidream_entries(pipeline):
    """Return the posterior of media/0.png and the embeddings of its caption, laid out as the cache has them."""
    posterior = stock_posterior(pipeline, pipeline.image_processor.preprocess(Image.open("media/0.png")))

    t5, _, llama, _, pooled, _ = pipeline.encode_prompt(
        "red", do_classifier_free_guidance=False, max_sequence_length=WORDS
    )
    first_clip, second_clip = pooled[0].split([4, 8])
    return posterior[:, None], [t5[0], llama[:, 0].transpose(0, 1), first_clip, second_clip]


@pytest.mark.parametrize(
    ("name", "stock_entries"), [("cogvideox", stock_cogvideox_entries), ("hidream", stock_hidream_entries)]
)
@torch.no_grad()
def test_the_cache_holds_what_the_stock_pipeline_encodes(xb, pipelines, name, stock_entries):
    write_media_job(name, pipelines, prepare={"batch_size": 2})
    prepare(xb, "--devices", 2)

    posterior, embeddings = stock_entries(load_pipeline(pipelines(name)))
    assert contains_tensor(posterior, cached("latents"))
    for embedding in embeddings:
        assert contains_tensor(embedding, cached("captions"))
    assert len(cached("latents")) == 4
    assert len(cached("captions")) == 4 * len(embeddings)


def exit_at_the_third_entry():
    def write_or_die(write_entry, *arguments):
        written = list(Path("cache").glob("*/latents/*/*.safetensors"))
        if len(written) >= 2:
            os._exit(9)
        write_entry(*arguments)

    wrap(cache_filling, "write_entry", write_or_die)


def forbid_loading_encoders():
    Components.load_vae = None
    Components.load_text_encoder = None


def test_encoding_goes_on_after_a_kill_and_redoes_only_what_changed(xb, pipelines):
    shutil.copytree(pipelines("cogvideox"), "model")
    write_media_job("cogvideox", pipelines, model={"source": "model"})
    prepare(xb, fault=exit_at_the_third_entry, status=1)
    assert "Encoded 6 entries and found 2 cached" in prepare(xb).out

    Path("media").rename("moved")
    assert "Encoded 0 entries" in prepare(xb, "--set", "data.path=moved").out
    Path("moved").rename("media")

    Path("media/1.txt").write_text("another")
    write_video("media/2.mov", np.zeros((9, 48, 48, 3), np.uint8))
    assert "Encoded 2 entries" in prepare(xb).out
    assert "Encoded 4 entries" in prepare(xb, "--set", "memory.text_encoder_4bit=true").out

    for name in ("text_encoder", "tokenizer"):
        shutil.rmtree(f"model/{name}")
    assert "[export] needs the text_encoder" in train(xb, "export.every_steps=1", status=2).err
    train(xb, fault=forbid_loading_encoders)
    assert column("step") == [1, 2, 3]


def pretend_avx512_bf16():
    bitsandbytes.nn.modules.has_avx512bf16 = lambda: True


@torch.no_grad()
def test_the_4bit_encoder_is_llama_in_nf4_on_any_processor(xb, pipelines, monkeypatch):
    def stock_embedding():
        states = pipeline._get_llama3_prompt_embeds("red", WORDS)
        return states[:, 0].transpose(0, 1)

    write_media_job("hidream", pipelines, memory={"text_encoder_4bit": True})
    prepare(xb, fault=pretend_avx512_bf16)

    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    pipeline = load_pipeline(pipelines("hidream"))
    assert not contains_tensor(stock_embedding(), cached("captions"))

    pipeline.text_encoder_4 = LlamaForCausalLM.from_pretrained(
        pipelines("hidream") / "text_encoder_4",
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        device_map="cpu",
    )
    assert contains_tensor(stock_embedding(), cached("captions"))


#: A run takes two updates under each of these, on so many devices.
LAYOUTS = [
    (4, ["parallel.engine=megatron", "parallel.tp=2", "parallel.cp=2"]),
    (2, ["parallel.engine=deepspeed", "parallel.zero=3"]),
    (4, ["parallel.engine=mesh", "parallel.pp=2", "parallel.zero=2"]),
    (2, ["parallel.engine=megatron"]),
]


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("cogvideox-i2v", None),
        exhaustive("cogvideox-i2v", LORA),
        exhaustive("hidream", None),
        exhaustive("hidream", LORA),
        exhaustive("wan", None),
    ],
    ids=str,
)
def test_a_run_passes_from_engine_to_engine(xb, pipelines, name, lora):
    tables = {"ema": {}, "diffusion": {"caption_dropout": 0.3}, "optimizer": {"lr": 1e-3}, "train": {"steps": 8}}
    if lora:
        tables["lora"] = lora
    write_media_job(name, pipelines, **tables)

    train(xb, output="straight")
    for number, (devices, settings) in enumerate(LAYOUTS, 1):
        train(xb, *settings, f"train.steps={2 * number}", devices=devices)

    for key in ("step", "loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "straight"), rel=1e-4)

    # The checkpoints have the weights, their average and the optimizer's state.
    tensors = read_saved_tensors()
    for key, expected in read_saved_tensors("straight").items():
        error = tensors[key] - expected
        assert error.float().norm() <= 1e-3 * expected.float().norm(), key


def test_a_run_resumes_bit_for_bit_with_its_noise_and_average(xb, pipelines):
    settings = {"caption_dropout": 0.3, "image_dropout": 0.3, "noise_offset": 0.1}
    write_media_job("cogvideox-i2v", pipelines, ema={}, diffusion=settings, train={"steps": 6})
    train(xb, "checkpoint.every_steps=4", output="straight")

    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000006"))
    assert "after update 4" in train(xb).err
    assert column("loss") == column("loss", "straight")
    assert_identical(read_saved_tensors(), read_saved_tensors("straight"))


def test_evaluation_has_fixed_noise_and_samples_are_files_that_play(xb, pipelines):
    evaluation = {"path": "media", "at_start": True, "every_epochs": 1, "noise_levels": [0.2, 0.8]}
    sample = {"prompts": CAPTIONS[0], "every_steps": 3, "at_start": True, "steps": 1, "fps": 12}
    write_media_job("cogvideox", pipelines, eval=evaluation, sample=sample, train={"steps": 4})
    train(xb)

    metrics = read_metrics()
    initial_loss = metrics[0]["initial_eval_loss"]
    assert ["eval_loss" in line for line in metrics] == [False, True, False, True]
    assert metrics[-1]["eval_loss"] < initial_loss

    # Neither the seed, the batch nor the devices change the loss of the same weights.
    settings = ("train.seed=1", "train.global_batch_size=6", "optimizer.lr=0", "train.steps=1", "sample.prompts=[]")
    train(xb, *settings, devices=2, output="other")
    other_metrics = read_metrics("other")[0]
    assert other_metrics["initial_eval_loss"] == pytest.approx(initial_loss, rel=1e-5)
    assert other_metrics["eval_loss"] == pytest.approx(initial_loss, rel=1e-5)

    sampled_steps = sorted(path.parent.name for path in Path("run/samples").glob("*/1.mp4"))
    assert sampled_steps == ["step-00000000", "step-00000003", "step-00000004"]
    with av.open("run/samples/step-00000004/1.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(48, 48)] * 9
        assert video.streams.video[0].average_rate == 12


def test_49_and_81_frames_train_and_other_shapes_fail_before_any_weight_is_read(xb, pipelines):
    write_media_job("cogvideox", pipelines, data={"frames": [49, 81], "sizes": ["16x16"]}, train={"steps": 2})
    for number, length in enumerate((49, 60, 81, 90)):
        write_video(f"media/{number}.mov", np.full((length, 16, 16, 3), 60 * number, np.uint8))

    lengths = [(bucket["frames"], bucket["latent_frames"], bucket["tokens"]) for bucket in run_check(xb).buckets]
    assert lengths == [(49, 14, 7), (81, 22, 11)]

    train(xb)
    tokens_per_sample = {round(line["tokens_per_second"] / line["samples_per_second"]) for line in read_metrics()}
    assert tokens_per_sample == {7, 11}

    error = train(xb, "data.frames=50", "data.sizes=1350x768", "model.components.vae=./nowhere", status=2).err
    assert "Use 49 or 53" in error
    assert "Use 1344x768 or 1360x768" in error


@pytest.mark.parametrize("name", [exhaustive("cogvideox-i2v"), exhaustive("hidream"), "wan"])
def test_xb_verify_matches_a_layout_against_the_stock_model(xb, pipelines, name):
    write_media_job(name, pipelines, parallel={"tp": 2}, diffusion={"caption_dropout": 0.5})
    result = xb("verify", "job.toml", "--platform", "cpu")
    assert result.status == 0, result.out + result.err
    assert "PASS" in result.out


@pytest.mark.parametrize("name", ["wan", exhaustive("cogvideox-i2v"), exhaustive("hidream")])
def test_xb_verify_runs_the_stock_model_in_bf16_to_record_a_bf16_job(xb, pipelines, name):
    write_media_job(name, pipelines, train={"precision": "bf16"}, cluster={"devices_per_node": 1})
    result = xb("verify", "job.toml", "--platform", "cpu", "--steps", 1, "--record", "trace.json")
    assert "in bf16 too" in result.err
    assert result.status == 0, result.out + result.err
    assert "PASS" in result.out
