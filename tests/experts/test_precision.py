"""What a half-precision run does with routers' biases, and with other tensors that transformers keeps in fp32."""

from pathlib import Path

import pytest
import torch

from tests.checkpoint.exports import export
from tests.checkpoint.runs import read_saved_tensors
from tests.experts.test_files import BIASED
from tests.jobs import exhaustive
from tests.sources.folders import VOCABULARY, edit_tensors, job_on
from tests.sources.stock_folders import assert_same_tensors, read_tensors, save_stock_model, toy_config, train
from xbackend.modeling.inventory import describe_narrowed_parameters
from xbackend.spec.registry import family_spec

ONE_UPDATE = {"steps": 1, "precision": "bf16"}


def select_biases(tensors):
    biases = {name: tensor for name, tensor in tensors.items() if name.endswith(("correction_bias", "expert_bias"))}
    assert biases
    return biases


def select_routers(tensors):
    routers = {name: tensor for name, tensor in tensors.items() if name.endswith("mlp.gate.weight")}
    assert routers
    return routers


def save_with_close_biases(model_type):
    """Save a model whose biases bf16 would all round to 5, and return those."""
    save_stock_model(toy_config(model_type, 4) | {"vocab_size": VOCABULARY}, "base")

    def move_biases(tensors):
        return tensors | {name: 5 + torch.rand_like(bias) / 100 for name, bias in select_biases(tensors).items()}

    edit_tensors(move_biases)
    return select_biases(read_tensors("base"))


@pytest.mark.parametrize("model_type", ["minimax_m2", *map(exhaustive, ["afmoe", "longcat_flash", "laguna"])])
def test_a_routers_bias_is_an_fp32_buffer(model_type):
    family = family_spec("causal").load(toy_config(model_type, 4), "bf16")
    with torch.device("meta"):
        biases = select_biases(dict(family.build().named_buffers()))

    assert {bias.dtype for bias in biases.values()} == {torch.float32}
    assert all(layer.router.bias in biases for layer in family.plan.experts if layer.router)


@pytest.mark.parametrize(
    ("model_type", "engine"),
    [
        ("ernie4_5_moe", "megatron"),
        exhaustive("minimax_m2", "deepspeed"),
        exhaustive("longcat_flash", "mesh"),
        exhaustive("afmoe", "mesh"),
        exhaustive("laguna", "megatron"),
    ],
)
def test_biases_pass_through_a_bf16_run_unchanged(xb, model_type, engine):
    biases = save_with_close_biases(model_type)
    job_on(train=ONE_UPDATE, parallel={"engine": engine})
    train(xb)
    export(xb, "run", "out")
    assert_same_tensors(select_biases(read_tensors("out")), biases)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["minimax_m2", "ernie4_5_moe"])
def test_moved_biases_are_exported_as_they_are(xb, model_type):
    save_with_close_biases(model_type)
    job_on(train=ONE_UPDATE, moe={"bias_update_rate": 0.001})
    train(xb)
    export(xb, "run", "out")

    before, after = (torch.cat(list(select_biases(read_tensors(folder)).values())) for folder in ("base", "out"))
    assert (after - before).abs().max().item() == pytest.approx(0.001, rel=0.01)
    assert {bias.dtype for bias in select_biases(read_saved_tensors()).values()} == {torch.float32}


def test_sampling_has_the_biases_that_transformers_would_round(monkeypatch):
    config = toy_config("minimax_m2", 4)
    weights = save_stock_model(config, "base").state_dict()
    monkeypatch.setattr("xbackend.models.causal.family.StockGenerator", lambda model, assets, device: model)

    model = family_spec("causal").load(config, "bf16").load_generator(weights, Path("base"), torch.device("cpu"))
    assert_same_tensors(select_biases(model.state_dict()), select_biases(weights))


def test_a_run_names_the_parameters_that_only_transformers_keeps_in_fp32():
    (note,) = describe_narrowed_parameters(family_spec("causal").load(BIASED, "bf16"))
    assert note.endswith("though transformers keeps them in fp32: mlp.gate.weight")
    assert not describe_narrowed_parameters(family_spec("causal").load(BIASED, "fp32"))


@pytest.mark.parametrize("is_lora", [False, exhaustive(True)])
def test_a_frozen_parameter_that_transformers_keeps_in_fp32_is_exported_unchanged(xb, is_lora):
    save_stock_model(BIASED, "base")
    job_on(train=ONE_UPDATE, **{"lora": {}} if is_lora else {})
    train(xb, *[] if is_lora else ["--set", 'model.freeze=["mlp.gate"]'])

    for dtype in ("bf16", "fp32"):
        export(xb, "run", dtype, "--dtype", dtype, *["--merge"] if is_lora else [])
        assert_same_tensors(select_routers(read_tensors(dtype)), select_routers(read_tensors("base")))
