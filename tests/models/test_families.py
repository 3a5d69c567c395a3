"""The conformance suite of language families, and checks of each spec against transformers' own config."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from xbackend.models.causal_spec import COMMON_KEYS

from tests.backends.helpers import load_backend
from tests.harness import load_family
from tests.jobs import CONFIGS
from tests.reference import mean_loss, samples_for, scattered, stock_model
from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.family import Kernels
from xbackend.modeling.weights import fill_random
from xbackend.pieces import Piece
from xbackend.spec.registry import family_spec


def every_model_type():
    """Return a test case for each model type of the language families, with the spec that takes it."""
    cases = []
    for family in ("gpt2", "llama"):
        spec = family_spec(family)
        cases += [pytest.param(spec, model_type, id=model_type) for model_type in spec.model_types]
    return cases


def plain_cross_entropy(head, hidden, labels):
    logits = head(hidden)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def run_units(family, units, batch):
    """Return the summed loss, and check on the way that the streams have the shapes that the family states."""
    streams = {}
    for unit in units:
        if streams:
            shapes = {name: stream.shape for name, stream in streams.items()}
            assert shapes == family.stream_shapes(batch)
        streams = unit.forward(streams, batch)
    return streams["loss"]


def parameters_of_units(model, units):
    parameters = set()
    for unit in units:
        for module in unit.modules:
            parameters.update(model.get_submodule(module).parameters())
    return parameters


# With dropout, two forward passes would differ by their random masks.
# The general family's models, whose heads and experts need an engine, are in test_general.py and tests/engines.
@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "gpt2-dropout" and not name.startswith("causal")])
def test_units_are_the_stock_forward(name):
    family = load_family(name)
    stock = scattered(stock_model(name))
    samples = samples_for(name, 1)
    model = family.build()
    model.load_state_dict(stock.state_dict())
    units = family.units(model, Kernels(load_backend("cpu").attention, plain_cross_entropy))
    batch = family.make_batch([Sample(values, seed=0) for values in samples])

    loss = run_units(family, units, batch) / family.loss_weight(batch)
    gradients = torch.autograd.grad(loss, model.parameters())

    stock_loss = mean_loss(stock, samples)
    stock_gradients = torch.autograd.grad(stock_loss, stock.parameters())
    torch.testing.assert_close(loss, stock_loss)
    torch.testing.assert_close(gradients, stock_gradients)
    assert parameters_of_units(model, units) == set(model.parameters())


@pytest.mark.parametrize(
    ("name", "width_key"), [("llama-tied-biased", "hidden_size"), ("qwen3", "hidden_size"), ("gpt2-untied", "n_embd")]
)
def test_random_weights_are_distributed_as_the_stock_ones(name, width_key):
    config = CONFIGS[name] | {width_key: 128}  # Wide enough for the statistics to settle.
    family = load_family(config)

    for key, stock in stock_model(config).named_parameters():
        ours = torch.empty(stock.shape)
        fill_random([Piece.unsharded(key, ours, "weight")], family, seed=1)

        assert ours.std().item() == pytest.approx(stock.std().item(), rel=0.1), key
        assert ours.mean().item() == pytest.approx(stock.mean().item(), abs=0.002), key
        zero_rows = (ours == 0).all(dim=-1)
        assert torch.equal(zero_rows, (stock == 0).all(dim=-1)), key


@pytest.mark.parametrize(
    ("family", "preset", "parameters"), [("llama", "llama-7b", 6_738_415_616), ("gpt2", "gpt2-medium", 354_871_296)]
)
def test_presets_have_the_published_size(family, preset, parameters):
    spec = family_spec(family)
    config = spec.merge(spec.presets[preset], {})
    with torch.device("meta"):
        model = spec.load(config, "bf16").build()

    assert model.num_parameters() == parameters


@pytest.mark.parametrize(("spec", "model_type"), every_model_type())
def test_a_spec_knows_the_defaults_and_keys_of_transformers(spec, model_type):
    stock = AutoConfig.for_model(model_type)

    sizes = spec.sizes(spec.merge({}, {"model_type": model_type}))

    assert sizes.layers == stock.num_hidden_layers
    assert sizes.vocabulary == stock.vocab_size
    assert sizes.positions == stock.max_position_embeddings
    assert sizes.split_by_tp["attention heads"] == stock.num_attention_heads
    for key, default in spec.default_sizes[model_type].items():
        assert default in (None, getattr(stock, key, None)), key

    # GPT-2's summary keys belong to its classification head, which a language model does not have.
    stock_keys = {key for key in stock.to_diff_dict() if not key.startswith("summary_")}
    known_keys = {*COMMON_KEYS, *spec.default_sizes[model_type], *spec.other_keys[model_type]}
    assert stock_keys <= known_keys


@pytest.mark.parametrize(("spec", "model_type"), every_model_type())
def test_a_toy_config_builds_and_divides(spec, model_type):
    toy = spec.toy({"model_type": model_type}, layers=3, heads=6)
    config = spec.merge({}, toy)
    for count in spec.sizes(config).split_by_tp.values():
        assert count % 6 == 0

    model = stock_model(dict(config))
    assert model.config.model_type == model_type
    assert model.config.num_hidden_layers == 3
    tokens = torch.zeros(1, 4, dtype=torch.long)
    assert model(tokens).logits.shape == (1, 4, 259)


def test_depth_can_be_cut_in_a_config_that_lists_its_layers():
    spec = family_spec("llama")
    config = spec.merge(stock_model("qwen2").config.to_dict(), {"num_hidden_layers": 3})
    assert load_family(config).config.layer_types == ["full_attention", "full_attention", "sliding_attention"]


def test_padding_samples_carry_no_weight():
    family = load_family("llama")
    values = {"tokens": np.arange(4), "labels": np.arange(4)}

    batch = family.make_batch([Sample(values, seed=0), Sample(values, seed=0, is_padding=True)])

    assert family.loss_weight(batch) == 4


@pytest.mark.parametrize("config", [{"hidden_act": "swoosh"}, {"rms_norm_eps": "small"}, {"pad_token_id": 999}])
def test_a_config_that_transformers_refuses_is_bad_input(config):
    with pytest.raises(InputError, match="config"):
        load_family(CONFIGS["llama"] | config)
