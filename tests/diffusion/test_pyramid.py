"""What pyramid flow has beyond the other families: causality, stages, and attention without a mask."""

import collections
import dataclasses
import json
from pathlib import Path

import av
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from xbackend.models.pyramid_flow.spec import SPEC
from xbackend.models.pyramid_flow.stages import SCHEDULE, ends, enter, noise_at, pyramid
from xbackend.models.pyramid_flow.vae import CausalVideoVAE

from tests.checkpoint.runs import assert_identical, stored, train
from tests.diffusion.pipelines import write_media_job
from tests.diffusion.stock import CHANNELS, KERNELS, WORDS, Latents
from tests.harness import load_family
from tests.jobs import column, layout, read_metrics
from tests.reference import scattered
from xbackend.diffusion.family import Generation
from xbackend.spec.diffusion import RANDOM, Shape
from xbackend.training.batches import micro_batches

TOY = SPEC.toy({}, layers=2, heads=2)


@torch.no_grad()
def test_no_frame_of_the_vae_sees_a_later_one():
    torch.manual_seed(0)
    vae, pixels = CausalVideoVAE.from_config(dict(TOY["vae"])), torch.randn(1, 3, 25, 16, 16)
    latents = vae.encode(pixels).latent_dist.parameters
    for first_changed, kept in ((1, 1), (8, 1), (9, 2), (17, 3)):
        other = vae.encode(torch.cat([pixels[:, :, :first_changed], -pixels[:, :, first_changed:]], 2)).latent_dist
        assert (other.parameters == latents).transpose(0, 2).flatten(1).all(1).tolist() == [t < kept for t in range(4)]
    latents = latents[:, :16]
    for kept in (1, 2, 3):
        other = vae.decode(torch.cat([latents[:, :, :kept], -latents[:, :, kept:]], 2)).sample
        same = (other == vae.decode(latents).sample).transpose(0, 2).flatten(1).all(1)
        assert same.tolist() == [t <= 8 * (kept - 1) for t in range(25)]


def predictions(family, model, frames):
    """For every frame's tokens."""
    text = {"text_encoder": torch.ones(1, 32), "text_encoder_2": torch.linspace(1, 2, WORDS * 16).view(1, WORDS, 16)}
    batch, streams = family.inputs([frames], torch.tensor([500.0]), text), {}
    for unit in family.units(model, KERNELS):
        streams = unit.forward(streams, batch)
    return streams["prediction"][0].split([frame[0].numel() // 4 for frame in frames])


def test_no_frame_of_the_transformer_sees_a_later_one():
    family = load_family("pyramid_flow")
    model, frames = scattered(family.build()), [torch.randn(CHANNELS, side, side) for side in (2, 2, 4, 8, 8)]
    before = predictions(family, model, frames)
    for changed in range(5):
        after = predictions(family, model, [-frame if time == changed else frame for time, frame in enumerate(frames)])
        assert list(map(torch.equal, before, after)) == [time < changed for time in range(5)]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.attentions = 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        if "attention" in str(operator):
            self.attentions.append((str(operator), (kwargs or {}).get("attn_mask")))
        return result


def test_attention_is_fused_has_no_mask_and_takes_memory_linear_in_the_tokens():
    family, figures = load_family("pyramid_flow"), []
    model = family.build()
    for count in (8, 32):
        saved = {}

        def keep(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            predictions(family, model, [torch.randn(CHANNELS, 16, 16)] * count)[-1].sum().backward()
        assert watch.attentions
        assert all("flash" in name and mask is None for name, mask in watch.attentions)
        assert watch.largest < (64 * count) ** 2 / 3
        figures.append(sum(saved.values()))
    assert figures[1] <= 4 * figures[0]


@pytest.mark.parametrize(("batch", "replicas"), [(1, 1), (3, 3), (8, 2)])
def test_any_batch_on_any_devices_trains_every_stage_and_frame(batch, replicas):
    family, values = load_family("pyramid_flow"), Latents("pyramid_flow", 1, 1)[0].values
    job = layout(dp=1).with_values(train={"global_batch_size": batch}, cluster={"devices_per_node": replicas})
    for rank in range(replicas):
        seen = collections.Counter()
        for step in range(1, 120 * replicas // batch + 1):
            for micro in micro_batches(job, family, collections.defaultdict(lambda: values), rank, step):
                stage = sum(1000 * micro.batch["timesteps"].item() <= span.last_timestep + 0.1 for span in SCHEDULE)
                seen[stage, int(micro.batch["places"][0, -1, 0])] += 1
        assert sorted(seen) == [(stage, frame) for stage in range(3) for frame in range(3)]
        assert [sum(seen[stage, frame] for frame in range(3)) for stage in range(3)] == [30, 60, 30]


def test_the_way_between_stages_leads_to_where_training_starts_them():
    assert [value for span in SCHEDULE[1:] for value in (span.kept, span.added)] == pytest.approx(
        [0.599880, 0.693028, 0.749625, 0.433662], abs=1e-6
    )
    torch.manual_seed(0)
    clean, noise = pyramid(torch.full((1, 1, 1024, 1024), 2.0)), torch.randn(1, 1, 1024, 1024)
    for stage in (1, 2):
        trained = ends(stage, clean, noise)[0]
        entered = enter(stage, ends(stage - 1, clean, noise)[1], torch.randn_like(trained))
        blocks = [torch.pixel_unshuffle(x, 2)[0].flatten(1) for x in (entered, trained)]
        torch.testing.assert_close(*((x.mean(1), x.cov()) for x in blocks), atol=0.02, rtol=0)


def test_noise_keeps_its_variance_and_is_doubled_by_an_exact_halving():
    noise = torch.randn(64, 16, 46, 82, generator=torch.Generator().manual_seed(0))
    assert [noise_at(stage, noise).std().item() for stage in range(3)] == pytest.approx([1] * 3, abs=0.01)
    torch.testing.assert_close(
        noise_at(0, noise[..., :8, :8]), 4 * torch.nn.functional.avg_pool2d(noise[..., :8, :8], 4)
    )


def test_no_backend_of_diffusers_takes_attention_past_the_engine():
    family, frames = load_family("pyramid_flow"), [torch.randn(CHANNELS, 4, 4)] * 2
    expected = predictions(family, model := scattered(family.build()), frames)
    with attention_backend("flex"):
        torch.testing.assert_close(predictions(family, model, frames), expected)


def test_a_perfect_model_generates_its_clip_from_the_history_that_it_was_trained_on():
    """It aims straight at each stage's end, as training has that."""
    family, sample = load_family("pyramid_flow"), Latents("pyramid_flow", 1, 1)[0]
    mean = sample.values["latents"][0]
    sample = dataclasses.replace(sample, values={**sample.values, "latents": torch.stack([mean, 0 * mean])}, level=1e-9)
    trained = {}
    for seed in range(12):
        for stage in range(3):
            batch = family.make_batch([dataclasses.replace(sample, seed=seed, part=stage)])
            trained[stage, int(batch["places"][0, -1, 0])] = batch

    def predict(batch, shape):
        timestep, last = 1000 * batch["timesteps"].item(), batch["last"][0]
        stage = sum(timestep <= span.last_timestep + 0.1 for span in SCHEDULE)
        span, seen = SCHEDULE[stage], trained[stage, int(batch["places"][0, -1, 0])]
        torch.testing.assert_close(batch["noisy"][:, : last.start], seen["noisy"][:, : last.start], atol=1e-4, rtol=0)
        place = (timestep - span.last_timestep) / (span.first_timestep - span.last_timestep)
        return (batch["noisy"] - seen["noisy"]) / place

    text = {name: sample.values[name] for name in SPEC.text_encoders}
    request = Generation(Shape(17, *(8 * side for side in mean.shape[2:])), 4, 1.0, 0, text, text)
    torch.testing.assert_close(family.generate(predict, request), mean, atol=1e-3, rtol=0)


def test_a_run_has_a_loss_per_stage_samples_and_exports_the_published_layout(xb):
    components = dict.fromkeys(SPEC.components[1:], RANDOM)
    model = {"source": None, "family": "pyramid_flow", "config": dict(TOY), "components": components}
    evaluation = {"path": "media", "at_start": True, "noise_levels": [0.5]}
    tables = {"eval": evaluation, "data": {"frames": 9}, "train": {"steps": 4}}
    write_media_job("pyramid_flow", str, model=model, ema={}, sample={"prompts": "red", "steps": 2}, **tables)
    train(xb, "parallel.cp=2", "parallel.pp=2", devices=4)
    last, keys = read_metrics()[-1], ["eval_loss", *(f"eval_loss_stage_{stage}" for stage in range(3))]
    assert len({last[key] for key in keys}) == 4
    assert last["eval_loss"] == pytest.approx(sum(last[key] for key in keys[1:]) / 3)
    with av.open("run/samples/step-00000004/1.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(48, 48)] * 9
    assert xb("sample", "run", "red", "--platform", "cpu", "--ema", "--frames", 17).status == 0
    assert xb("export", "run", "model").status == 0
    folders = {"diffusion_transformer_768p", "causal_video_vae", *SPEC.components[2:]}
    assert {path.name for path in Path("model").iterdir()} == folders
    config = json.loads(Path("model/diffusion_transformer_768p/config.json").read_text())
    assert config["_class_name"] == "PyramidFluxTransformer"

    Path("model/diffusion_transformer_768p").rename("model/diffusion_transformer_384p")
    write_media_job("pyramid_flow", lambda _: "model", optimizer={"lr": 0}, export={}, **tables)
    train(xb, "train.steps=1", output="next")
    assert [column(f"initial_{key}", "next")[0] for key in keys] == pytest.approx([last[key] for key in keys], rel=1e-5)
    weights = [{k: x for k, x in stored(run).items() if not k.startswith(("ema.", "opt"))} for run in ("next", "run")]
    assert_identical(*weights)
    assert Path("next/exports/step-00000001/diffusion_transformer_384p").is_dir()


def test_xb_verify_holds_its_padded_batches_to_the_stock_model(xb):
    assert xb("init", "pyramid_flow").status == 0
    result = xb("verify", "--rehearse", "--platform", "cpu", "--set", "train.precision=fp32", "--steps", 1)
    assert (result.status, "PASS" in result.out) == (0, True), result.out + result.err
