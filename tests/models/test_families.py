"""The conformance suite of families, and each spec against the transformers config that it stands for."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from xbackend.models.causal_spec import COMMON_KEYS

from tests.harness import load_family
from tests.jobs import CONFIGS
from tests.reference import mean_loss, samples_for, scattered, stock_model
from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.family import Kernels
from xbackend.modeling.weights import fill_random
from xbackend.pieces import Piece
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec, family_spec

MODEL_TYPES = [(spec, model_type) for spec in map(family_spec, ("gpt2", "llama")) for model_type in spec.model_types]


def plain_cross_entropy(head, hidden, labels):
    return torch.nn.functional.cross_entropy(head(hidden).flatten(0, 1), labels.flatten(), reduction="sum")


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "gpt2-dropout"])
def test_units_are_the_stock_forward(name):
    family, stock, samples = load_family(name), scattered(stock_model(name)), samples_for(name, 1)
    model = family.build()
    model.load_state_dict(stock.state_dict())
    units = family.units(model, Kernels(backend_spec("cpu").load(Intents()).attention, plain_cross_entropy))
    batch, streams = family.make_batch([Sample(values, 0) for values in samples]), {}
    for unit in units:
        assert {key: x.shape for key, x in streams.items()} in ({}, family.stream_shapes(batch))
        streams = unit.forward(streams, batch)
    ours, theirs = streams["loss"] / family.loss_weight(batch), mean_loss(stock, samples)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, model.parameters()), torch.autograd.grad(theirs, stock.parameters())
    )
    in_units = {p for unit in units for module in unit.modules for p in model.get_submodule(module).parameters()}
    assert in_units == set(model.parameters())


@pytest.mark.parametrize("name", ["llama-tied-biased", "qwen3", "gpt2-untied"])
def test_random_weights_are_distributed_as_the_stock_ones(name):
    config = CONFIGS[name] | ({"n_embd": 128} if "gpt2" in name else {"hidden_size": 128})
    family = load_family(config)
    for key, stock in stock_model(config).named_parameters():
        ours = torch.empty(stock.shape)
        fill_random([Piece(key, "weight", tuple(stock.shape), (0,) * stock.ndim, ours)], family, seed=1)
        assert ours.std().item() == pytest.approx(stock.std().item(), rel=0.1), key
        assert ours.mean().item() == pytest.approx(stock.mean().item(), abs=0.002), key
        assert torch.equal((ours == 0).all(-1), (stock == 0).all(-1)), key


@pytest.mark.parametrize(
    ("family", "preset", "parameters"), [("llama", "llama-7b", 6_738_415_616), ("gpt2", "gpt2-medium", 354_871_296)]
)
def test_presets_have_the_published_size(family, preset, parameters):
    spec = family_spec(family)
    with torch.device("meta"):
        assert spec.load(spec.merge(spec.presets[preset], {}), "bf16").build().num_parameters() == parameters


@pytest.mark.parametrize(("spec", "model_type"), MODEL_TYPES, ids=[kind for _, kind in MODEL_TYPES])
def test_spec_knows_the_defaults_and_keys_of_transformers(spec, model_type):
    stock = AutoConfig.for_model(model_type)
    sizes = spec.sizes(spec.merge({}, {"model_type": model_type}))
    assert (sizes.layers, sizes.vocabulary) == (stock.num_hidden_layers, stock.vocab_size)
    assert (sizes.positions, sizes.split_by_tp["attention heads"]) == (
        stock.max_position_embeddings,
        stock.num_attention_heads,
    )
    for key, default in spec.default_sizes[model_type].items():
        assert default in (None, getattr(stock, key, None)), key
    own = {key for key in stock.to_diff_dict() if not key.startswith("summary_")}
    assert own <= {*COMMON_KEYS, *spec.default_sizes[model_type], *spec.other_keys[model_type]}


@pytest.mark.parametrize(("spec", "model_type"), MODEL_TYPES, ids=[kind for _, kind in MODEL_TYPES])
def test_toy_config_builds_and_divides(spec, model_type):
    config = spec.merge({}, spec.toy({"model_type": model_type}, layers=3, heads=6))
    assert all(count % 6 == 0 for count in spec.sizes(config).split_by_tp.values())
    model = stock_model(dict(config))
    assert (model.config.model_type, model.config.num_hidden_layers) == (model_type, 3)
    assert model(torch.zeros(1, 4, dtype=torch.long)).logits.shape == (1, 4, 259)


def test_depth_can_be_cut_in_a_config_that_lists_its_layers():
    spec = family_spec("llama")
    config = spec.merge(stock_model("qwen2").config.to_dict(), {"num_hidden_layers": 3})
    assert load_family(config).config.layer_types == ["full_attention", "full_attention", "sliding_attention"]


def test_padding_samples_carry_no_weight():
    family, values = load_family("llama"), {"tokens": np.arange(4), "labels": np.arange(4)}
    assert family.loss_weight(family.make_batch([Sample(values, 0), Sample(values, 0, is_padding=True)])) == 4


@pytest.mark.parametrize("config", [{"hidden_act": "swoosh"}, {"rms_norm_eps": "small"}, {"pad_token_id": 999}])
def test_a_config_that_transformers_refuses_is_bad_input(config):
    with pytest.raises(InputError, match="config"):
        load_family(CONFIGS["llama"] | config)
