"""LoRA on routed experts, held to PEFT's `target_parameters`."""

from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoint.exports import export
from tests.experts.test_files import BIASED, MIXTRAL, ON_TWO_RANKS, SQUARE_GPT_OSS, TWELVE
from tests.jobs import column, exhaustive
from tests.reference import scattered
from tests.sources.folders import TOKENS, build_starting_model, job_on
from tests.sources.stock_folders import (
    assert_adapter_equals_merge,
    compute_logits,
    load_stock,
    read_tensors,
    save_stock_model,
    train,
)
from xbackend.engines.stored import is_quantized
from xbackend.errors import InputError
from xbackend.family import named_tensors
from xbackend.job.lora import LoraSettings, read_adapter
from xbackend.job.schema import Job
from xbackend.modeling.expert_lora import find_unstacked_experts
from xbackend.modeling.lora import LoraFamily
from xbackend.spec.registry import family_spec

LORA = {"rank": 3, "alpha": 12.0}
BOTH_STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
#: PEFT adapts the fused stack at twice the rank for these layers. For "all-linear" it also adapts the routers.
PROJECTIONS = ["q_proj", "gate_proj", "up_proj", "down_proj"]
ALL_LINEAR = {"stacks": None, "layers": "all-linear"}
STACKS_AND_QUERIES = {"stacks": BOTH_STACKS}
ONLY_STACKS = {"stacks": BOTH_STACKS, "layers": []}
DBRX = {
    "model_type": "dbrx",
    "vocab_size": 67,
    "d_model": 32,
    "n_heads": 4,
    "n_layers": 2,
    "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
    "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 32},
}
TRAINED = "LoRA trains the routed experts of 2 layer(s): "


def check(xb, config, **lora):
    save_stock_model(config, "base")
    job_on(lora=LORA | lora)
    result = xb("check", "job.toml")
    return result.status, " ".join(result.out.split())


def save_peft_adapter(folder, stacks, layers=("q_proj",), **settings):
    """Save with PEFT an adapter on ./base whose weights are not zero, and return the adapted model."""
    layers = layers if isinstance(layers, str) else list(layers)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=layers, target_parameters=stacks, **settings)
    adapted = peft.get_peft_model(load_stock("base"), config)
    scattered(torch.nn.ParameterList(weight for weight in adapted.parameters() if weight.requires_grad), seed=1)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("config", "lora", "message"),
    [
        (TWELVE, {}, TRAINED + "gate_up_proj, down_proj"),
        (TWELVE, {"targets": "all-linear", "dropout": 0.1}, "lora.dropout does not apply to the routed experts"),
        (TWELVE, {"targets": ["gate_proj", "up_proj"]}, TRAINED + "gate_up_proj"),
        (MIXTRAL, {"targets": ["w2"]}, TRAINED + "down_proj"),
        (TWELVE, {"targets": ["q_proj", "v_proj"]}, "LoRA leaves the routed experts frozen"),
    ],
)
def test_the_job_says_whether_experts_train(xb, config, lora, message):
    status, output = check(xb, config, **lora)
    assert status == 0
    assert message in output


@pytest.mark.parametrize(
    ("train_modules", "message"), [((), "LoRA leaves the routed experts frozen"), (("experts",), "train in full")]
)
def test_the_job_says_what_becomes_of_experts_that_no_adapter_fits(train_modules, message):
    settings = LoraSettings(rank=2, alpha=2, train_modules=train_modules)
    notes = LoraFamily(family_spec("causal").load(DBRX, "fp32"), settings).describe_coverage()
    assert message in notes[0]


def test_doges_experts_are_found_in_its_embeddings():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("doge", is_moe=True, num_hidden_layers=1))
    assert find_unstacked_experts(model) == ["model.layers.0.mlp.down_embed", "model.layers.0.mlp.up_embed"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("up_proj", "gate_proj and up_proj are one tensor"),
        ("gate", "model.layers.0.mlp.gate, which cannot have an adapter: it is a router"),
        ("experts.3.down_proj", "matches no linear layer"),
    ],
)
def test_a_target_out_of_reach_is_refused(xb, target, message):
    status, output = check(xb, TWELVE, targets=["q_proj", target])
    assert status != 0
    assert message in output


@pytest.mark.parametrize(
    ("config", "tables"),
    [
        (TWELVE, ON_TWO_RANKS),
        exhaustive(BIASED, {"lora": LORA | {"dropout": 0.1, "train_modules": ["mlp.gate"]}}),
        exhaustive(MIXTRAL, {"lora": LORA | {"targets": ["experts"]}, "memory": {"swap_blocks": 1}}),
        exhaustive(SQUARE_GPT_OSS, {"lora": LORA | {"rslora": True}}),
    ],
)
def test_the_adapter_in_peft_equals_the_merged_model(xb, config, tables):
    save_stock_model(config, "base")
    job_on(**{"lora": LORA} | tables)
    train(xb)
    assert_adapter_equals_merge(xb)

    stacks = load_stock("merged").model.layers[-1].mlp.experts
    original = load_stock("base").model.layers[-1].mlp.experts
    assert not torch.equal(stacks.gate_up_proj, original.gate_up_proj)
    assert not torch.equal(stacks.down_proj, original.down_proj)


@pytest.mark.parametrize(
    ("config", "stacks", "layers"),
    [
        (TWELVE, BOTH_STACKS, ["q_proj"]),
        (SQUARE_GPT_OSS, ["gate_up_proj"], ["q_proj"]),
        (TWELVE, None, "all-linear"),
        exhaustive(SQUARE_GPT_OSS, BOTH_STACKS, ["q_proj"]),
        exhaustive(TWELVE, None, PROJECTIONS),
        exhaustive(MIXTRAL, None, "all-linear"),
        exhaustive(BIASED, None, "all-linear"),
    ],
)
def test_pefts_adapter_is_continued_or_merged(config, stacks, layers):
    save_stock_model(config, "base")
    expected = compute_logits(save_peft_adapter("adapter", stacks, layers))
    job_on(lora={"adapter": "adapter"})
    torch.testing.assert_close(compute_logits(build_starting_model()), expected, rtol=1e-4, atol=1e-4)

    for file in Path("adapter").glob("adapter_*"):
        file.rename(Path("base", file.name))
    job_on()
    torch.testing.assert_close(compute_logits(build_starting_model()), expected, rtol=1e-4, atol=1e-4)


def test_a_doubled_rank_with_another_scale_is_refused():
    save_stock_model(TWELVE, "base")
    save_peft_adapter("adapter", None, PROJECTIONS, use_rslora=True)
    with pytest.raises(InputError, match="PEFT has doubled the rank and the alpha of the experts' gate_up_proj"):
        read_adapter("lora.adapter", Path("adapter/adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("config", "parallel", "targets"),
    [
        (TWELVE, {"engine": "mesh", "ep": 2, "zero": 3}, ALL_LINEAR),
        exhaustive(SQUARE_GPT_OSS, {"engine": "megatron", "ep": 2}, STACKS_AND_QUERIES),
        exhaustive(BIASED, {"engine": "megatron", "tp": 2, "sequence_parallel": True}, STACKS_AND_QUERIES),
        exhaustive(TWELVE, {"engine": "megatron", "tp": 2, "sequence_parallel": True}, ALL_LINEAR),
        exhaustive(TWELVE, {"engine": "mesh", "tp": 2}, ALL_LINEAR),
        exhaustive(TWELVE, {"engine": "deepspeed", "zero": 3}, ALL_LINEAR),
        exhaustive(TWELVE, {"engine": "megatron", "ep": 2}, ONLY_STACKS),
        exhaustive(TWELVE, {"engine": "mesh", "ep": 2, "zero": 3}, ONLY_STACKS),
    ],
)
def test_updates_equal_those_of_peft(xb, config, parallel, targets):
    """The update is far from AdamW's limit of a sign, so that it shows each gradient's size."""
    save_stock_model(config, "base")
    adapted = save_peft_adapter("adapter", **targets)
    optimizer = {"lr": 1.0, "eps": 1.0, "weight_decay": 0.0, "clip_grad_norm": 1e9}
    tables = ON_TWO_RANKS | {"parallel": parallel, "optimizer": optimizer, "moe": {"balance_weight": 0.0}}
    job_on(lora={"adapter": "adapter"}, train={"steps": 1}, **tables)
    train(xb)
    export(xb, "run", "trained")

    loss = adapted(input_ids=TOKENS, labels=TOKENS).loss
    loss.backward()
    torch.optim.AdamW(adapted.parameters(), lr=1.0, eps=1.0, weight_decay=0.0).step()
    adapted.save_pretrained("expected")
    assert column("loss") == pytest.approx([loss.item()], rel=1e-5)
    torch.testing.assert_close(read_tensors("trained"), read_tensors("expected"), rtol=1e-4, atol=1e-5)
    reloaded = peft.PeftModel.from_pretrained(load_stock("base"), "trained")
    torch.testing.assert_close(compute_logits(reloaded), compute_logits(adapted), rtol=1e-3, atol=1e-3)


def test_frozen_experts_are_quantized_and_routers_are_not():
    job = Job.model_validate({"lora": {}, "memory": {"frozen_dtype": "float8"}})
    family = LoraFamily(family_spec("causal").load(SQUARE_GPT_OSS, "fp32"), LoraSettings(rank=2, alpha=2))
    tensors = named_tensors(family.build(), family)
    quantized = [name for name in tensors if ".0.mlp." in name and is_quantized(job, family, name, tensors[name])]
    assert quantized == ["model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["megatron", "mesh"])
@pytest.mark.parametrize("memory", [{"frozen_dtype": "nf4"}, {"frozen_dtype": "float8", "swap_blocks": 1}], ids=str)
def test_quantized_experts_under_expert_parallelism_verify(xb, engine, memory):
    save_stock_model(TWELVE, "base")
    job_on(lora=LORA, memory=memory, **ON_TWO_RANKS | {"parallel": {"ep": 2, "engine": engine}})
    result = xb("verify", "job.toml")
    assert result.status == 0, result.out + result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_on_experts_verifies_on_a_model_that_is_cut(xb, is_merged):
    save_stock_model(TWELVE, "base")
    save_peft_adapter("base" if is_merged else "adapter", BOTH_STACKS)
    job_on(**{} if is_merged else {"lora": {"adapter": "adapter"}})

    result = xb("verify", "job.toml", "--layers", "1")
    assert result.status == 0, result.out + result.err
    assert is_merged or "the reference reads it as the job does" in result.err
