"""Pyramid flow against numbers that upstream's own code made. They are not ours, so they lie outside the repository."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from xbackend.models.diffusers_spec import toy_clip, toy_t5
from xbackend.models.patches import latents_of
from xbackend.models.pyramid_flow.spec import SPEC
from xbackend.models.pyramid_flow.stages import SCHEDULE, sampling_places
from xbackend.models.pyramid_flow.vae import CausalVideoVAE

from tests.checkpoint.runs import train
from tests.diffusion.pipelines import write_media_job
from tests.diffusion.stock import KERNELS
from xbackend.spec.diffusion import RANDOM

FOLDER = Path(os.environ.get("PYRAMID_FLOW_REFERENCE", Path(__file__).parents[3] / "shared/reference/pyramid-flow"))
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="PYRAMID_FLOW_REFERENCE names no folder")


def read(name):
    return json.loads((FOLDER / name).read_text())


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", "abc")
@torch.no_grad()
def test_the_transformer_reproduces_upstreams(case):
    given = {key[2:]: x for key, x in load_file(FOLDER / "transformer_cases.safetensors").items() if key[0] == case}
    family = SPEC.load(SPEC.merge(read("transformer/config.json"), {}), "fp32")
    model = family.build()
    model.load_state_dict(load_file(FOLDER / "transformer/diffusion_pytorch_model.safetensors"))
    clips = [given[key] for key in (*sorted(key for key in given if key.startswith("history")), "noisy")]
    frames = [[frame for clip in clips for frame in clip[index].unbind(1)] for index in range(len(clips[0]))]
    text = {"text_encoder": given["pooled"], "text_encoder_2": given["text"] * given["text_mask"][..., None]}
    batch, streams = family.inputs(frames, given["timestep"], text), {}
    for unit in family.units(model, KERNELS):
        streams = unit.forward(streams, batch)
    expected = given["output"].transpose(1, 2)
    for output in (streams["prediction"], family.stock_tokens(model, batch)):
        assert_close(latents_of(output[:, batch["last"][0]], expected.shape[1:]), expected)


@pytest.fixture(scope="module")
def cases():
    return load_file(FOLDER / "vae_cases.safetensors")


@pytest.fixture
def vae():
    return CausalVideoVAE.from_pretrained(FOLDER / "vae").requires_grad_(False)


@pytest.mark.parametrize(
    ("case", "chunk", "prefix"),
    [("image", 2, ""), ("clip17", 2, ""), ("clip33", 9, ""), ("clip33", 2, "chunked_"), ("tiled", 2, "")],
)
def test_the_vae_encodes_as_upstreams(vae, cases, case, chunk, prefix):
    vae.chunk_latents, vae.use_tiling, vae.tile_pixels = chunk, case == "tiled", 64
    posterior = vae.encode(cases[f"{case}.pixels"]).latent_dist
    assert_close([posterior.mean, posterior.logvar], [cases[f"{case}.{prefix}{key}"] for key in ("mean", "logvar")])


@pytest.mark.parametrize(("case", "chunk"), [("decode", 2), ("decode", 1), ("tiled_decode", 2)])
def test_the_vae_decodes_as_upstreams(vae, cases, case, chunk):
    vae.chunk_latents, vae.use_tiling, vae.tile_pixels = chunk, "tiled" in case, 64
    assert_close(vae.decode(cases[f"{case}.latent"]).sample, cases[f"{case}.pixels"])


def test_a_folder_that_upstream_wrote_trains_and_exports_with_its_configs(xb):
    for name, folder in (("transformer", "diffusion_transformer_768p"), ("vae", "causal_video_vae")):
        shutil.copytree(FOLDER / name, f"model/{folder}", copy_function=shutil.copyfile)
    config = {"text_encoder": {**toy_clip(), "hidden_size": 12}, "text_encoder_2": dict(toy_t5(24))}
    model = {"config": config, "components": dict.fromkeys(SPEC.components[2:], RANDOM)}
    write_media_job("pyramid_flow", lambda _: "model", model=model, export={})
    train(xb)
    written = json.loads(Path("run/exports/step-00000003/causal_video_vae/config.json").read_text())
    assert written.items() >= read("vae/config.json").items()


def test_the_stages_are_upstreams():
    for ours, theirs in zip(SCHEDULE, read("stages.json")["stages"], strict=True):
        assert [ours.start_sigma, ours.end_sigma] == pytest.approx(
            [theirs["start_sigma"], theirs["end_sigma"]], abs=1e-6
        )
        assert [ours.first_timestep, ours.last_timestep] == theirs["timestep_range"]
        assert list(map(ours.timestep, theirs["train_sigmas"])) == pytest.approx(theirs["train_timesteps"], abs=1e-4)
        assert (places := sampling_places(5)) == pytest.approx(theirs["inference_sigmas"], abs=1e-6)
        assert list(map(ours.timestep, places[:-1])) == pytest.approx(theirs["inference_timesteps"], abs=1e-4)


def test_the_full_size_models_have_the_published_names_and_shapes():
    family = SPEC.load(config := SPEC.merge(SPEC.presets["pyramid-flow-miniflux"], {}), "bf16")
    with torch.device("meta"):
        models = {"transformer": family.build(), "vae": CausalVideoVAE.from_config(config["vae"])}
    shapes = {key: {name: list(x.shape) for name, x in model.state_dict().items()} for key, model in models.items()}
    assert shapes == read("published_shapes.json")
