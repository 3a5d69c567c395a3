"""Each objective and its settings give the loss and the gradients of the stock model and scheduler."""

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
from xbackend.diffusion.noise import Draws, compute_noise_level
from xbackend.job.diffusion_tables import Diffusion
from xbackend.job.lora import LoraSettings
from xbackend.modeling.lora import LoraFamily
from xbackend.spec.registry import family_spec


def loss_through_units(family, model, samples):
    """Return the mean loss from the family's units, and check that they hand on streams of the declared shapes."""
    batch = family.make_batch(samples)
    streams = {}
    for unit in family.units(model, KERNELS):
        if streams:
            shapes = {name: tensor.shape for name, tensor in streams.items()}
            assert shapes == family.stream_shapes(batch)
        streams = unit.forward(streams, batch)
    return streams["loss"] / family.loss_weight(batch)


def load_preset(family_name, preset, precision):
    spec = family_spec(family_name)
    return spec.load(spec.merge(spec.presets[preset], {}), precision)


def gradients(loss, model):
    """Return the gradient of each parameter, in the order of their names."""
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def assert_matches_stock(name, samples, *, settings, stock_settings):
    """Check the family's loss and gradients with the `[diffusion]` keys `settings` against the stock loss."""
    family = load_family(name)
    family.objective = Diffusion(**settings)
    stock = scattered(stock_model(name))
    stock_weights = stock.state_dict()
    model = family.build()
    model.load_state_dict({key: stock_weights[family.upstream_name(key)] for key in model.state_dict()})

    expected_loss = diffusion_loss(stock, samples, **stock_settings)
    expected_gradients = gradients(expected_loss, stock)

    units_loss = loss_through_units(family, model, samples)
    torch.testing.assert_close(units_loss, expected_loss)
    torch.testing.assert_close(gradients(units_loss, model), expected_gradients)

    # `xb verify` takes this loss for its reference.
    plain_loss = family.plain_loss(stock, family.make_batch(samples)) / len(samples)
    torch.testing.assert_close(plain_loss, expected_loss)
    torch.testing.assert_close(gradients(plain_loss, stock), expected_gradients)


@pytest.mark.parametrize("update", range(3))
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_units_compute_the_published_objective(name, update):
    samples = Latents(name, count=12, batch=4)[4 * update : 4 * update + 4]
    assert_matches_stock(name, samples, settings={}, stock_settings={})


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
    samples = Latents(name, count=8, batch=8)[:]
    assert_matches_stock(name, samples, settings=settings, stock_settings=settings)


@pytest.mark.parametrize("name", ["cogvideox-i2v", "hidream", "pyramid_flow"])
def test_an_evaluation_takes_its_level_and_none_of_the_settings(name):
    samples = []
    for number, sample in enumerate(Latents(name, count=3, batch=3), 1):
        samples.append(dataclasses.replace(sample, level=0.25 * number, part=number % 3))

    settings = {"caption_dropout": 1.0, "image_dropout": 1.0, "shift": 3.0, "snr_gamma": 0.1, "noise_offset": 1.0}
    assert_matches_stock(name, samples, settings=settings, stock_settings={})


@pytest.mark.parametrize(("timestep", "signal_share"), [(0, 0.99915), (499, 0.242359), (999, 0)])
def test_cogvideox_has_the_published_schedule(timestep, signal_share):
    family = load_preset("cogvideox", "cogvideox1.5-5b", "fp32")
    noised = family.add_noise(torch.ones(()), torch.zeros(()), (timestep + 0.5) / 1000)
    assert noised.latents.item() ** 2 == pytest.approx(signal_share, abs=1e-6)


@pytest.mark.parametrize("name", ["cogvideox", "hidream"])
def test_a_perfect_prediction_takes_the_stock_scheduler_to_the_clean_latents(name):
    family = load_family(name)
    scheduler = stock_scheduler(name)
    scheduler.set_timesteps(5)
    clean, noise = torch.randn(2, 8)
    # CogVideoX rounds a level down to a whole timestep, so its level lies in the middle of that.
    offset = 0.5 if name == "cogvideox" else 0.0

    latents = noise
    for timestep in scheduler.timesteps:
        noised = family.add_noise(clean, noise, (timestep.item() + offset) / 1000)
        torch.testing.assert_close(noised.latents, latents)
        latents = scheduler.step(family.output_to_velocity(noised.target), timestep, latents).prev_sample.float()
    torch.testing.assert_close(latents, clean)


def test_every_routed_expert_and_gate_gets_a_gradient_whatever_the_config_says():
    spec = family_spec("hidream")
    family = spec.load(spec.merge({}, TRANSFORMERS["hidream"] | {"force_inference_output": True}), "fp32")
    torch.manual_seed(0)
    model = scattered(family.build())
    loss_through_units(family, model, Latents("hidream", count=16, batch=16)[:]).backward()

    routed = {name: weight for name, weight in model.named_parameters() if ".experts." in name or ".gate." in name}
    # Each of the 4 blocks has 4 experts of 3 matrices, and a gate.
    assert len(routed) == 4 * (4 * 3 + 1)
    for name, weight in routed.items():
        assert weight.grad is not None, name
        assert weight.grad.any(), name


def with_values(sample, values):
    return dataclasses.replace(sample, values=sample.values | values)


@pytest.mark.parametrize("dropped", ["empty", "zeros"])
def test_captions_and_images_are_dropped_at_their_rates_and_change_no_other_draw(dropped):
    family = load_family("cogvideox-i2v")
    empty_embedding = torch.full((5, 16), 7.0)
    latents = Latents("cogvideox-i2v", count=400, batch=400)
    samples = [with_values(sample, {"empty.text_encoder": empty_embedding}) for sample in latents]

    without_dropout = family.make_batch(samples)
    family.objective = Diffusion(caption_dropout=0.25, dropped_caption=dropped, image_dropout=0.5)
    batch = family.make_batch(samples)

    substitute = empty_embedding if dropped == "empty" else torch.zeros_like(empty_embedding)
    is_caption_dropped = (batch["caption"] == substitute).flatten(1).all(1)
    _, image_channels = batch["noisy"].chunk(2, dim=2)
    is_image_dropped = ~image_channels.flatten(1).any(1)
    assert is_caption_dropped.float().mean() == pytest.approx(0.25, abs=0.05)
    assert is_image_dropped.float().mean() == pytest.approx(0.5, abs=0.05)
    assert (is_caption_dropped & is_image_dropped).float().mean() == pytest.approx(0.125, abs=0.05)

    assert torch.equal(batch["caption"][~is_caption_dropped], without_dropout["caption"][~is_caption_dropped])
    assert torch.equal(batch["target"], without_dropout["target"])


@pytest.mark.parametrize(("distribution", "scale"), [("uniform", 1.0), ("logit_normal", 1.0), ("logit_normal", 1.7)])
def test_noise_levels_are_distributed_as_diffusers_draws_them(distribution, scale):
    objective = Diffusion(timesteps=distribution, sigmoid_scale=scale)
    quantiles = [Draws(seed).uniform("level") for seed in range(20_000)]
    levels = torch.tensor([compute_noise_level(quantile, objective, "", tokens=0) for quantile in quantiles])

    stock_levels = diffusers.training_utils.compute_density_for_timestep_sampling(
        distribution, batch_size=200_000, logit_mean=0.0, logit_std=scale, generator=torch.Generator().manual_seed(0)
    )
    marks = torch.linspace(0.05, 0.95, 10)
    torch.testing.assert_close(levels.quantile(marks), stock_levels.quantile(marks), atol=0.01, rtol=0)


def test_the_shift_by_resolution_is_that_of_the_flux_pipeline():
    median = compute_noise_level(0.5, Diffusion(resolution_shift=True), "uniform", tokens=1024)
    assert median == pytest.approx(1 / (1 + math.exp(-calculate_shift(1024))))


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
    loaded = load_preset(family, preset, "bf16")
    with torch.device("meta"):
        model = loaded.build()
    assert model.num_parameters() == parameters
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_hidreams_usual_lora_has_the_published_size():
    family = LoraFamily(load_preset("hidream", "hidream-i1", "bf16"), LoraSettings(32, 32))
    with torch.device("meta"):
        model = family.build()
    assert len(family.targets) == 1072
    assert model.num_parameters(only_trainable=True) == 294_780_928


#: The defaults of HiDream's class build no model, so its spec has the published model's values for these keys.
HIDREAM_PUBLISHED = {
    "patch_size": 2,
    "in_channels": 16,
    "caption_channels": [4096, 4096],
    "axes_dims_rope": [64, 32, 32],
}


@pytest.mark.parametrize(
    ("name", "published"), [("cogvideox", {}), ("hidream", HIDREAM_PUBLISHED), ("flux", {}), ("wan", {})]
)
def test_a_spec_has_the_keys_and_the_defaults_of_diffusers(name, published):
    family = load_family(name)
    parameters = inspect.signature(family.stock_class).parameters
    stock_defaults = {key: parameter.default for key, parameter in parameters.items()}
    assert stock_defaults.keys() == family.spec.defaults.keys()

    # JSON turns the signature's tuples into the lists that a config has.
    assert json.loads(json.dumps(stock_defaults)) | published == family.spec.defaults


def test_the_defaults_of_hidreams_class_build_no_model():
    with torch.device("meta"), pytest.raises(TypeError):
        diffusers.HiDreamImageTransformer2DModel()


def test_the_posterior_mean_can_replace_sampling():
    family = load_family("wan")
    samples = Latents("wan", count=4, batch=4)[:]
    without_deviation = []
    for sample in samples:
        mean, deviation = sample.values["latents"]
        posterior = torch.stack([mean, torch.zeros_like(deviation)])
        without_deviation.append(with_values(sample, {"latents": posterior}))

    expected = family.make_batch(without_deviation)["target"]
    assert not torch.equal(family.make_batch(samples)["target"], expected)

    family.objective = Diffusion(posterior="mean")
    assert torch.equal(family.make_batch(samples)["target"], expected)
