"""Pyramid flow reproduces the outputs of upstream's code.

Those outputs are not part of this repository. The tests are skipped unless PYRAMID_FLOW_REFERENCE or the default folder
has them.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from xbackend.models.patches import unpatchify
from xbackend.models.pyramid_flow.spec import SPEC
from xbackend.models.pyramid_flow.stages import SCHEDULE, sampling_sigmas
from xbackend.models.pyramid_flow.vae import CausalVideoVAE
from xbackend.models.toy_configs import toy_clip, toy_t5

from tests.checkpoint.runs import train
from tests.diffusion.pipelines import write_media_job
from tests.diffusion.stock import run_units
from xbackend.spec.diffusion import RANDOM

DEFAULT_FOLDER = Path(__file__).parents[3] / "shared/reference/pyramid-flow"
REFERENCE_FOLDER = Path(os.environ.get("PYRAMID_FLOW_REFERENCE", DEFAULT_FOLDER))
pytestmark = pytest.mark.skipif(not REFERENCE_FOLDER.is_dir(), reason="PYRAMID_FLOW_REFERENCE names no folder")


def read_reference(name):
    return json.loads((REFERENCE_FOLDER / name).read_text())


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", "abc")
@torch.no_grad()
def test_the_transformer_reproduces_upstreams(case):
    all_cases = load_file(REFERENCE_FOLDER / "transformer_cases.safetensors")
    given = {key.removeprefix(f"{case}."): tensor for key, tensor in all_cases.items() if key.startswith(case)}
    family = SPEC.load(SPEC.merge(read_reference("transformer/config.json"), {}), "fp32")
    model = family.build()
    model.load_state_dict(load_file(REFERENCE_FOLDER / "transformer/diffusion_pytorch_model.safetensors"))

    # Upstream has clips of (batch, channels, frames, height, width), and the family a list of frames per sample.
    history_keys = sorted(key for key in given if key.startswith("history"))
    frames_per_sample = []
    for index in range(len(given["noisy"])):
        frames = []
        for key in (*history_keys, "noisy"):
            frames += given[key][index].unbind(1)
        frames_per_sample.append(frames)

    text = {"text_encoder": given["pooled"], "text_encoder_2": given["text"] * given["text_mask"][..., None]}
    batch = family.inputs(frames_per_sample, given["timestep"], text)
    noisy_tokens = batch["noisy_frame_slices"][0]

    expected = given["output"].transpose(1, 2)
    for output in (run_units(family, model, batch)["prediction"], family.stock_tokens(model, batch)):
        assert_close(unpatchify(output[:, noisy_tokens], expected.shape[1:]), expected)


@pytest.fixture(scope="module")
def cases():
    return load_file(REFERENCE_FOLDER / "vae_cases.safetensors")


@pytest.fixture
def vae():
    return CausalVideoVAE.from_pretrained(REFERENCE_FOLDER / "vae").requires_grad_(False)


@pytest.mark.parametrize(
    ("case", "chunk", "prefix"),
    [("image", 2, ""), ("clip17", 2, ""), ("clip33", 9, ""), ("clip33", 2, "chunked_"), ("tiled", 2, "")],
)
def test_the_vae_encodes_as_upstreams(vae, cases, case, chunk, prefix):
    vae.chunk_latents = chunk
    vae.use_tiling = case == "tiled"
    vae.tile_pixels = 64

    posterior = vae.encode(cases[f"{case}.pixels"]).latent_dist
    assert_close(posterior.mean, cases[f"{case}.{prefix}mean"])
    assert_close(posterior.logvar, cases[f"{case}.{prefix}logvar"])


@pytest.mark.parametrize(("case", "chunk"), [("decode", 2), ("decode", 1), ("tiled_decode", 2)])
def test_the_vae_decodes_as_upstreams(vae, cases, case, chunk):
    vae.chunk_latents = chunk
    vae.use_tiling = case == "tiled_decode"
    vae.tile_pixels = 64
    assert_close(vae.decode(cases[f"{case}.latent"]).sample, cases[f"{case}.pixels"])


def test_a_folder_that_upstream_wrote_trains_and_exports_with_its_configs(xb):
    for name, folder in (("transformer", "diffusion_transformer_768p"), ("vae", "causal_video_vae")):
        shutil.copytree(REFERENCE_FOLDER / name, f"model/{folder}", copy_function=shutil.copyfile)
    config = {"text_encoder": {**toy_clip(), "hidden_size": 12}, "text_encoder_2": dict(toy_t5(24))}
    model = {"config": config, "components": dict.fromkeys(SPEC.components[2:], RANDOM)}
    write_media_job("pyramid_flow", lambda _: "model", model=model, export={})
    train(xb)

    written = json.loads(Path("run/exports/step-00000003/causal_video_vae/config.json").read_text())
    assert written.items() >= read_reference("vae/config.json").items()


def test_the_stages_are_upstreams():
    for stage, upstream in zip(SCHEDULE, read_reference("stages.json")["stages"], strict=True):
        assert stage.start_sigma == pytest.approx(upstream["start_sigma"], abs=1e-6)
        assert stage.end_sigma == pytest.approx(upstream["end_sigma"], abs=1e-6)
        assert [stage.first_timestep, stage.last_timestep] == upstream["timestep_range"]

        training_timesteps = [stage.timestep(sigma) for sigma in upstream["train_sigmas"]]
        assert training_timesteps == pytest.approx(upstream["train_timesteps"], abs=1e-4)

        inference_sigmas = sampling_sigmas(5)
        inference_timesteps = [stage.timestep(sigma) for sigma in inference_sigmas[:-1]]
        assert inference_sigmas == pytest.approx(upstream["inference_sigmas"], abs=1e-6)
        assert inference_timesteps == pytest.approx(upstream["inference_timesteps"], abs=1e-4)


def tensor_shapes(model):
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def test_the_full_size_models_have_the_published_names_and_shapes():
    config = SPEC.merge(SPEC.presets["pyramid-flow-miniflux"], {})
    family = SPEC.load(config, "bf16")
    with torch.device("meta"):
        transformer = family.build()
        vae = CausalVideoVAE.from_config(config["vae"])

    shapes = {"transformer": tensor_shapes(transformer), "vae": tensor_shapes(vae)}
    assert shapes == read_reference("published_shapes.json")
