"""What the VAE and the text encoder are given: whole frames wherever they fit, and captions cleaned as upstream's."""

import sys
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.commands import load_job
from tests.diffusion.pipelines import load_pipeline, write_media_job
from tests.diffusion.stock import WORDS
from xbackend.data.media.plan import prepare_media
from xbackend.diffusion.components import Components
from xbackend.diffusion.encode import encode_missing
from xbackend.diffusion.generate import write_sample
from xbackend.errors import InputError
from xbackend.hardware import host_memory
from xbackend.job.model import resolve_model
from xbackend.spec.diffusion import DiffusionSpec
from xbackend.spec.registry import backend_spec, family_spec

#: The photos are wider than a tile of Wan's VAE.
WIDTH = 320
HEIGHT = 32


def write_job(pipelines, caption="red", **prepare):
    """Write a job for Wan on one photo. `prepare` are the keys of `[prepare]`."""
    Path("photos").mkdir(exist_ok=True)
    add_photo("a", caption)
    data = {"path": "photos", "sizes": [f"{WIDTH}x{HEIGHT}"], "frames": 1}
    write_media_job("wan", pipelines, data=data, prepare=prepare)


def add_photo(name, caption="red"):
    pixels = np.random.default_rng(ord(name)).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(f"photos/{name}.png")
    Path(f"photos/{name}.txt").write_text(caption, encoding="utf-8")


def open_job_and_family():
    """Return ./job.toml, its resolved model and the model's family."""
    file = load_job("job.toml", [])
    model = resolve_model(file)
    return file, model, model.family.load(model.config, "fp32")


class CacheEntries(NamedTuple):
    latents: list[torch.Tensor]
    embeddings: list[torch.Tensor]


def encode():
    """Fill the cache of ./job.toml in this process, and return its entries in the order of the job's files."""
    file, model, family = open_job_and_family()
    data = prepare_media(file, model, family.rules)
    backend = backend_spec("cpu").load(file.job.backend, False)
    backend.device = torch.device("cpu")
    encode_missing(file.job, model, family, data, backend)

    return CacheEntries(
        latents=[load_file(path)["values"] for path in data.list_latent_entries(file.job)],
        embeddings=[load_file(path)["values"] for path in data.list_caption_entries(file.job, "text_encoder")],
    )


@torch.no_grad()
def stock_posterior(pipeline, name, tiled):
    """Return what diffusers encodes of a photo, as (2, frames, channels, height, width)."""
    pipeline.vae.use_tiling = tiled
    pixels = pipeline.video_processor.preprocess_video([Image.open(f"photos/{name}.png")])
    posterior = pipeline.vae.encode(pixels).latent_dist
    return torch.cat([posterior.mean, posterior.std]).transpose(1, 2)


def fail_unless_tiled(monkeypatch, method):
    """Make a method of Wan's VAE run out of device memory unless it works in tiles."""
    original = getattr(diffusers.AutoencoderKLWan, method)

    def limited(vae, *arguments, **options):
        if not vae.use_tiling:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")
        return original(vae, *arguments, **options)

    monkeypatch.setattr(diffusers.AutoencoderKLWan, method, limited)


@pytest.mark.parametrize("prepare", [{}, {"vae_tiling": True}], ids=str)
def test_latents_are_untiled_unless_the_job_asks_for_tiles(pipelines, prepare):
    write_job(pipelines, **prepare)
    pipeline = load_pipeline(pipelines("wan"))
    untiled = stock_posterior(pipeline, "a", tiled=False)
    tiled = stock_posterior(pipeline, "a", tiled=True)
    assert not torch.allclose(untiled, tiled, atol=1e-3)
    torch.testing.assert_close(encode().latents, [tiled if prepare else untiled])


def test_a_bucket_that_does_not_fit_is_tiled_from_then_on_and_every_run_says_so(pipelines, monkeypatch, capsys):
    write_job(pipelines)
    with monkeypatch.context() as patch:
        fail_unless_tiled(patch, "_encode")
        encode()
    assert "latents of 320x32 are encoded in tiles" in capsys.readouterr().err

    add_photo("b")
    pipeline = load_pipeline(pipelines("wan"))
    torch.testing.assert_close(encode().latents, [stock_posterior(pipeline, name, tiled=True) for name in "ab"])
    assert "latents of 320x32 are encoded in tiles" in capsys.readouterr().err

    write_job(pipelines, vae_tiling=False)
    torch.testing.assert_close(encode().latents, [stock_posterior(pipeline, name, tiled=False) for name in "ab"])


def limit_host_memory(monkeypatch, available):
    """Make the host report `available` bytes, as the files of a cgroup with that limit would."""
    bound = host_memory.HostMemory(total_bytes=available, available_bytes=available)
    monkeypatch.setattr(host_memory, "_find_memory_cgroups", lambda: [(None, None)])
    monkeypatch.setattr(host_memory, "_read_cgroup_memory", lambda folder, controller: bound)


@pytest.mark.parametrize(("available", "tiled"), [(2**19, True), (2**24, False)])
def test_on_the_host_a_bucket_is_tiled_before_whole_frames_would_exhaust_its_memory(
    pipelines, monkeypatch, available, tiled
):
    write_job(pipelines)
    limit_host_memory(monkeypatch, available)
    expected = stock_posterior(load_pipeline(pipelines("wan")), "a", tiled)
    torch.testing.assert_close(encode().latents, [expected])


def test_a_job_that_forbids_tiles_runs_out_of_memory(pipelines, monkeypatch):
    write_job(pipelines, vae_tiling=False)
    fail_unless_tiled(monkeypatch, "_encode")
    with pytest.raises(torch.OutOfMemoryError):
        encode()


@pytest.mark.parametrize("limited_memory", [None, "device", "host"])
@torch.no_grad()
def test_a_sample_is_decoded_in_tiles_only_if_it_does_not_fit(pipelines, monkeypatch, capsys, limited_memory):
    needs_tiles = limited_memory is not None
    write_job(pipelines)
    file, model, family = open_job_and_family()
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, family.rules.channels, HEIGHT // 8, WIDTH // 8, generator=generator)

    pipeline = load_pipeline(pipelines("wan"))
    pipeline.vae.use_tiling = needs_tiles
    decoded = pipeline.vae.decode(latents.transpose(0, 1)[None]).sample
    expected = pipeline.video_processor.postprocess_video(decoded, "pil")[0][0]

    if limited_memory == "device":
        fail_unless_tiled(monkeypatch, "_decode")
    if limited_memory == "host":
        limit_host_memory(monkeypatch, 2**19)
    write_sample(
        Path("out.png"),
        latents,
        settings=file.job.sample,
        job=file.job,
        family=family,
        components=Components(model, family),
        device=torch.device("cpu"),
    )

    difference = np.asarray(Image.open("out.png"), int) - np.asarray(expected, int)
    assert np.abs(difference).max() <= 1
    assert ("in tiles" in capsys.readouterr().err) == needs_tiles


@pytest.mark.parametrize(("written", "clean"), [("a\uff0cb\uff01", "a,b!"), ("\u201ca\u201d\n &amp;", '"a" &')])
@torch.no_grad()
def test_wans_captions_are_cleaned_with_ftfy(pipelines, monkeypatch, written, clean):
    # The reference gets the clean caption, and must not clean it again.
    monkeypatch.setattr("diffusers.pipelines.wan.pipeline_wan.is_ftfy_available", lambda: False)
    write_job(pipelines, caption=written)
    pipeline = load_pipeline(pipelines("wan"))
    expected = pipeline.encode_prompt(clean, do_classifier_free_guidance=False, max_sequence_length=WORDS)[0]
    torch.testing.assert_close(encode().embeddings, list(expected))


def test_embeddings_that_were_cached_before_captions_were_cleaned_are_not_reused(pipelines, monkeypatch):
    write_job(pipelines, caption="a\uff0cb")
    with monkeypatch.context() as patch:
        patch.setattr(type(family_spec("wan")), "caption_version", DiffusionSpec.caption_version)
        patch.setattr("ftfy.fix_text", str)
        (stale,) = encode().embeddings
    (fresh,) = encode().embeddings
    assert not torch.equal(stale, fresh)


def test_without_ftfy_wans_captions_are_refused(pipelines, monkeypatch):
    write_job(pipelines)
    monkeypatch.setitem(sys.modules, "ftfy", None)
    with pytest.raises(InputError, match="pip install ftfy"):
        encode()
