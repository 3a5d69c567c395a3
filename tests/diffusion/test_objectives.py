"""Each objective and its settings, against the stock model and scheduler."""

import dataclasses
import inspect
import json
import math

import diffusers
import diffusers.training_utils
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift

from tests.diffusion.stock import KERNELS, TRANSFORMERS, Latents, diffusion_loss, stock_scheduler
from tests.harness import load_family
from tests.reference import scattered, stock_model
from xbackend.diffusion.noise import Draws, noise_level
from xbackend.job.diffusion_tables import Diffusion
from xbackend.job.lora import LoraSettings
from xbackend.modeling.lora import LoraFamily
from xbackend.spec.registry import family_spec


def through_units(family, model, samples):
    batch, streams = family.make_batch(samples), {}
    for unit in family.units(model, KERNELS):
        assert {key: x.shape for key, x in streams.items()} in ({}, family.stream_shapes(batch))
        streams = unit.forward(streams, batch)
    return streams["loss"] / family.loss_weight(batch)


def gradients(loss, model):
    return torch.autograd.grad(loss, [p for _, p in sorted(model.named_parameters())], materialize_grads=True)


def assert_objective(name, samples, objective=None, **reference):
    family, stock = load_family(name), scattered(stock_model(name))
    family.objective = Diffusion(**objective or reference)
    model = family.build()
    model.load_state_dict({key: stock.state_dict()[family.upstream_name(key)] for key in model.state_dict()})
    expected = diffusion_loss(stock, samples, **reference)
    wanted = gradients(expected, stock)
    plain = family.plain_loss(stock, family.make_batch(samples)) / len(samples)
    for loss, of in ((through_units(family, model, samples), model), (plain, stock)):
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(gradients(loss, of), wanted)


@pytest.mark.parametrize("shape", range(3))
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_units_compute_the_published_objective(name, shape):
    assert_objective(name, Latents(name, 12, 4)[4 * shape : 4 * shape + 4])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cogvideox", {"snr_gamma": 0.5}),
        ("cogvideox", {"noise_offset": 0.3}),
        ("hidream", {"shift": 3.0}),
        ("wan", {"shift": 3.0}),
    ],
    ids=str,
)
def test_a_setting_changes_the_objective_as_diffusers_does(name, settings):
    assert_objective(name, Latents(name, 8, 8)[:], **settings)


@pytest.mark.parametrize("name", ["cogvideox-i2v", "hidream", "pyramid_flow"])
def test_an_evaluation_takes_its_level_and_none_of_the_settings(name):
    samples = [dataclasses.replace(s, level=0.25 * n, part=n % 3) for n, s in enumerate(Latents(name, 3, 3), 1)]
    settings = {"caption_dropout": 1.0, "image_dropout": 1.0, "shift": 3.0, "snr_gamma": 0.1, "noise_offset": 1.0}
    assert_objective(name, samples, settings)


def test_cogvideox_has_the_published_schedule():
    spec = family_spec("cogvideox")
    family = spec.load(spec.merge(spec.presets["cogvideox1.5-5b"], {}), "fp32")
    signal = [family.add_noise(torch.ones(()), torch.zeros(()), (t + 0.5) / 1000).latents ** 2 for t in (0, 499, 999)]
    assert signal == pytest.approx([0.99915, 0.242359, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["cogvideox", "hidream"])
def test_a_perfect_prediction_takes_the_stock_scheduler_to_the_clean_latents(name):
    family, scheduler, (clean, latents) = load_family(name), stock_scheduler(name), torch.randn(2, 8)
    scheduler.set_timesteps(5)
    noise = latents
    for timestep in scheduler.timesteps:
        noised = family.add_noise(clean, noise, (timestep.item() + 0.5 * (name != "hidream")) / 1000)
        torch.testing.assert_close(noised.latents, latents)
        latents = scheduler.step(family.velocity(noised.target), timestep, latents).prev_sample.float()
    torch.testing.assert_close(latents, clean)


def test_every_routed_expert_and_gate_gets_a_gradient_whatever_the_config_says():
    spec = family_spec("hidream")
    family = spec.load(spec.merge({}, TRANSFORMERS["hidream"] | {"force_inference_output": True}), "fp32")
    torch.manual_seed(0)
    model = scattered(family.build())
    through_units(family, model, Latents("hidream", 16, 16)[:]).backward()
    routed = {name: p.grad for name, p in model.named_parameters() if ".experts." in name or ".gate." in name}
    assert len(routed) == 4 * (4 * 3 + 1)
    assert [name for name, gradient in routed.items() if gradient is None or not gradient.any()] == []


@pytest.mark.parametrize("dropped", ["empty", "zeros"])
def test_captions_and_images_are_dropped_at_their_rates_and_change_no_other_draw(dropped):
    family, empty = load_family("cogvideox-i2v"), torch.full((5, 16), 7.0)
    samples = [
        dataclasses.replace(s, values={**s.values, "empty.text_encoder": empty})
        for s in Latents("cogvideox-i2v", 400, 400)
    ]
    kept = family.make_batch(samples)
    family.objective = Diffusion(caption_dropout=0.25, dropped_caption=dropped, image_dropout=0.5)
    batch = family.make_batch(samples)
    no_caption = (batch["caption"] == empty * (dropped == "empty")).flatten(1).all(1)
    no_image = ~batch["noisy"].chunk(2, 2)[1].flatten(1).any(1)
    shares = [flags.float().mean() for flags in (no_caption, no_image, no_caption & no_image)]
    assert shares == pytest.approx([0.25, 0.5, 0.125], abs=0.05)
    assert torch.equal(batch["caption"][~no_caption], kept["caption"][~no_caption])
    assert torch.equal(batch["target"], kept["target"])


def test_noise_levels_are_distributed_as_diffusers_draws_them():
    quantiles, marks = [Draws(seed).uniform("level") for seed in range(20_000)], torch.linspace(0.05, 0.95, 10)
    for kind, scale in (("uniform", 1.0), ("logit_normal", 1.0), ("logit_normal", 1.7)):
        ours = [noise_level(q, Diffusion(timesteps=kind, sigmoid_scale=scale), "", 0) for q in quantiles]
        theirs = diffusers.training_utils.compute_density_for_timestep_sampling(
            kind, 200_000, 0.0, scale, generator=torch.Generator().manual_seed(0)
        )
        torch.testing.assert_close(torch.tensor(ours).quantile(marks), theirs.quantile(marks), atol=0.01, rtol=0)
    by_size = noise_level(0.5, Diffusion(resolution_shift=True), "uniform", 1024)
    assert by_size == pytest.approx(1 / (1 + math.exp(-calculate_shift(1024))))


@pytest.mark.parametrize(
    ("family", "preset", "parameters"),
    [
        ("cogvideox", "cogvideox1.5-5b", 5_570_676_352),
        ("cogvideox", "cogvideox1.5-5b-i2v", 5_571_594_880),
        ("hidream", "hidream-i1", 17_105_733_184),
        ("pyramid_flow", "pyramid-flow-miniflux", 1_972_059_200),
        ("flux", "flux.1-dev", 11_901_408_320),
        ("wan", "wan2.1-t2v-1.3b", 1_418_996_800),
        ("wan", "wan2.1-t2v-14b", 14_288_491_584),
    ],
)
def test_presets_have_the_published_size(family, preset, parameters):
    spec = family_spec(family)
    loaded = spec.load(spec.merge(spec.presets[preset], {}), "bf16")
    with torch.device("meta"):
        model = loaded.build()
    assert model.num_parameters() == parameters
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_hidreams_usual_lora_has_the_published_size():
    spec = family_spec("hidream")
    family = LoraFamily(spec.load(spec.merge(spec.presets["hidream-i1"], {}), "bf16"), LoraSettings(32, 32))
    with torch.device("meta"):
        assert (len(family.targets), family.build().num_parameters(only_trainable=True)) == (1072, 294_780_928)


@pytest.mark.parametrize("name", ["cogvideox", "hidream", "flux", "wan"])
def test_spec_knows_the_keys_of_diffusers(name):
    family = load_family(name)
    stock = {key: value.default for key, value in inspect.signature(family.stock_class).parameters.items()}
    assert stock.keys() == family.spec.defaults.keys()
    assert name == "hidream" or json.loads(json.dumps(stock)) == family.spec.defaults


def test_the_posteriors_mean_may_take_the_place_of_a_draw():
    family, samples = load_family("wan"), Latents("wan", 4, 4)[:]
    certain = []
    for sample in samples:
        posterior = sample.values["latents"].clone()
        posterior[1] = 0
        certain.append(dataclasses.replace(sample, values={**sample.values, "latents": posterior}))
    expected = family.make_batch(certain)["target"]
    assert not torch.equal(family.make_batch(samples)["target"], expected)
    family.objective = Diffusion(posterior="mean")
    assert torch.equal(family.make_batch(samples)["target"], expected)
