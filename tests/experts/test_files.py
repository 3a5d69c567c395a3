"""Experts load from files that hold them one by one or stacked, and are exported as `save_pretrained` does it."""

from pathlib import Path

import pytest
import torch

from tests.checkpoint.exports import export
from tests.experts.models import DEEPSEEK, GPT_OSS, QWEN, USUAL_COEFFICIENT
from tests.jobs import column, exhaustive
from tests.sources.folders import TOKENS, VOCABULARY, build_starting_model, edit_tensors, job_on
from tests.sources.stock_folders import (
    assert_same_tensors,
    compute_logits,
    load_stock,
    read_tensors,
    save_stock_model,
    train,
)
from xbackend.modeling import stored_tensors
from xbackend.modeling.weights import fill_pretrained
from xbackend.pieces import Piece
from xbackend.spec.registry import family_spec

#: A sort by name puts expert 10 before expert 2, and `gate_up_proj` is (12, 32, 32), so that its transpose fits too.
TWELVE = QWEN | USUAL_COEFFICIENT | {"vocab_size": VOCABULARY, "num_experts": 12}
MIXTRAL = {key: value for key, value in TWELVE.items() if key not in ("num_experts", "moe_intermediate_size")}
MIXTRAL |= {"model_type": "mixtral", "num_local_experts": 12, "intermediate_size": 16}
#: Its files have the stacks, as (experts, inputs, outputs), and both are square.
SQUARE_GPT_OSS = (
    GPT_OSS | USUAL_COEFFICIENT | {"vocab_size": VOCABULARY, "num_local_experts": 12, "intermediate_size": 32}
)
BIASED = DEEPSEEK | USUAL_COEFFICIENT | {"vocab_size": VOCABULARY, "n_routed_experts": 12}
TENTH = "model.layers.1.mlp.experts.10.up_proj.weight"
ON_TWO_RANKS = {"parallel": {"ep": 2}, "cluster": {"devices_per_node": 2}}


@pytest.mark.parametrize("is_one_by_one", [True, False])
@pytest.mark.parametrize("config", [TWELVE, MIXTRAL, exhaustive(SQUARE_GPT_OSS), exhaustive(BIASED)])
def test_either_form_gives_the_stock_logits(config, is_one_by_one):
    save_stock_model(config, "base", save_original_format=is_one_by_one, max_shard_size="40KB")
    has_single_experts = any(".experts.10." in name for name in read_tensors("base"))
    assert has_single_experts == (is_one_by_one and config is not SQUARE_GPT_OSS)

    job_on()
    ours = build_starting_model()
    stock = load_stock("base")
    assert_same_tensors(ours.state_dict(), stock.state_dict())
    torch.testing.assert_close(compute_logits(ours), compute_logits(stock))


def test_a_rank_reads_only_its_own_experts(monkeypatch):
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = save_stock_model(TWELVE, "base").get_parameter(name)
    opened = []
    open_tensor = stored_tensors.open_tensor
    monkeypatch.setattr(stored_tensors, "open_tensor", lambda tensor: opened.append(tensor.key) or open_tensor(tensor))

    # The piece spans the end of each gate projection and the start of each up projection.
    piece = Piece(name, "weight", full_shape=(12, 32, 32), offset=(9, 13, 4), view=torch.empty(2, 7, 20))
    fill_pretrained([piece], family_spec("causal").load(TWELVE, "fp32"), Path("base"))
    assert torch.equal(piece.view, expected[piece.slices])
    assert sorted(key.split(".")[5] for key in opened) == ["10", "10", "9", "9"]


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def renumbered(tensors):
    return {name.replace(".experts.10.", ".experts.12."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(TENTH), f"has no {TENTH}, which is one of 12 experts"),
        (without(".experts.11."), "has no model.layers.0.mlp.experts.11."),
        (renumbered, "has no model.layers.0.mlp.experts.10."),
        (without(".up_proj."), "but not the other weights of model.layers.0.mlp.experts.gate_up_proj"),
        (without(".experts."), "has no weights for model.layers.0.mlp.experts."),
        (lambda tensors: tensors | {TENTH: tensors[TENTH].T.contiguous()}, f"{TENTH} has the shape (32, 16)"),
        (lambda tensors: tensors | {TENTH: tensors[TENTH].to(torch.int8)}, f"{TENTH} is quantized to I8"),
    ],
)
def test_a_missing_or_damaged_expert_is_an_error(xb, change, message):
    save_stock_model(TWELVE, "base")
    edit_tensors(change)
    job_on()

    result = xb("check", "job.toml")
    assert result.status != 0
    assert message in " ".join(result.out.split())


def test_layers_that_transformers_skips_are_reported_once(xb):
    save_stock_model(BIASED, "base")
    draft_layer = {f"model.layers.61.mlp.experts.{index}.up_proj.weight": torch.ones(16, 32) for index in range(12)}
    edit_tensors(lambda tensors: tensors | draft_layer)
    job_on()

    result = xb("check", "job.toml")
    assert result.status == 0
    assert "has 12 tensor(s) that transformers does not load" in " ".join(result.out.split())
    assert result.out.count("layers.61") == 1


@pytest.mark.parametrize(
    ("config", "is_one_by_one", "engine"),
    [
        (TWELVE, False, "mesh"),
        exhaustive(TWELVE, True, "megatron"),
        exhaustive(MIXTRAL, True, "mesh"),
        exhaustive(SQUARE_GPT_OSS, True, "megatron"),
        exhaustive(BIASED, True, "megatron"),
    ],
)
def test_an_untrained_export_from_two_ranks_is_what_save_pretrained_writes(xb, config, is_one_by_one, engine):
    save_stock_model(config, "expected")
    save_stock_model(config, "base", save_original_format=is_one_by_one)
    tables = ON_TWO_RANKS | {"parallel": {"ep": 2, "engine": engine}}
    job_on(optimizer={"lr": 0.0}, train={"steps": 1}, **tables)
    train(xb)
    stock_loss = load_stock("base")(input_ids=TOKENS, labels=TOKENS).loss.item()
    assert column("loss") == pytest.approx([stock_loss], rel=1e-5)

    export(xb, "run", "out", "--shard-size", "20KB")
    assert_same_tensors(read_tensors("out"), read_tensors("expected"))
    assert_same_tensors(load_stock("out").state_dict(), load_stock("base").state_dict())


@pytest.mark.exhaustive
def test_a_routers_bias_stays_in_fp32_in_a_bf16_run(xb):
    save_stock_model(BIASED, "base")
    job_on(train={"steps": 1, "precision": "bf16"})
    train(xb)
    export(xb, "run", "out")

    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    exported = read_tensors("out")
    assert_same_tensors({name: exported[name]}, {name: read_tensors("base")[name]})
    assert exported["model.layers.1.mlp.experts.0.up_proj.weight"].dtype == torch.bfloat16
