"""The general family: what it finds out about a model, what it refuses, and how it reads a job's overrides."""

import json
import math

import pytest
import torch
import transformers
from xbackend.models.causal.faithful_toy import make_faithful_toy
from xbackend.models.causal.plan import UnusablePlan, translate_plan
from xbackend.models.engine_attention import ENGINE_ATTENTION, CausalMask, UnmodelledAttention

from tests.harness import load_family, run_trace
from tests.jobs import CONFIGS, GLOBAL_BATCH, exhaustive, layout, write_job
from tests.reference import assert_gradients, mean_loss, samples_for, stock_model, with_weights
from tests.stock_documents import make_conversations
from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.job.hub import read_json
from xbackend.libraries.transformers_conversion_compat import decode_special_floats
from xbackend.modeling.weights import fill_random
from xbackend.pieces import Piece
from xbackend.sharding_plan import LogitTransform
from xbackend.spec.registry import family_spec

SPEC = family_spec("causal")
LLAMA = CONFIGS["llama"]


def toy(model_type, **values):
    return dict(make_faithful_toy({"model_type": model_type, **values}))


@pytest.mark.parametrize(
    ("model_type", "refused"),
    [
        ("qwen3_moe", set()),
        ("olmo2", {"sequence_parallel"}),
        ("bloom", {"tp", "sequence_parallel", "cp"}),
        ("mamba", {"tp", "sequence_parallel", "cp", "pp"}),
        ("gemma4_text", {"sequence_parallel", "cp", "pp"}),
    ],
)
def test_the_code_of_a_model_decides_its_axes(model_type, refused):
    assert SPEC.sizes({"model_type": model_type}).refused_axes.keys() == refused


@pytest.mark.parametrize(
    ("model_type", "cause"), [("bert", r"see later ones.*is_decoder = true"), ("bart", "encoder-decoder")]
)
def test_a_model_that_does_not_predict_the_next_token_is_refused(model_type, cause):
    with pytest.raises(InputError, match=cause):
        SPEC.sizes({"model_type": model_type})


def test_scales_and_caps_are_those_of_the_full_size():
    gemma = load_family({"model_type": "gemma2", "num_hidden_layers": 2}, "bf16").plan
    assert gemma.embedding_scale == 2304**0.5
    assert gemma.logits == LogitTransform(softcap=30.0)

    # Gemma rounds the square root of 3,072, 55.43, to the weights' precision.
    assert load_family({"model_type": "gemma", "num_hidden_layers": 2}, "bf16").plan.embedding_scale == 55.5
    assert load_family({"model_type": "cohere", "num_hidden_layers": 2}).plan.logits == LogitTransform(scale=0.0625)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
PHI3 = LLAMA | {
    "model_type": "phi3",
    "hidden_size": 64,
    "rope_parameters": LONG_ROPE,
    "original_max_position_embeddings": 8,
}


@pytest.mark.parametrize(
    ("make_config", "settings"),
    [
        pytest.param(lambda: CONFIGS["causal-granite"], {"pp": 2}, id="scales around the blocks"),
        pytest.param(lambda: PHI3, {"tp": 2}, id="gathered outputs and a rope that depends on the length"),
        pytest.param(lambda: CONFIGS["causal-qwen3_5"], {}, id="linear attention"),
        pytest.param(
            lambda: toy("gemma4_text", num_kv_shared_layers=10), {"recompute": "full"}, id="blocks that share keys"
        ),
        exhaustive(lambda: toy("zaya"), {"engine": "deepspeed", "dp": 2, "zero": 3}),
        exhaustive(lambda: toy("bloom"), {"pp": 2}),
        exhaustive(lambda: toy("gemma2"), {"tp": 2, "cp": 2}),
        exhaustive(lambda: toy("phi"), {"engine": "mesh", "tp": 2, "dp": 2, "zero": 3}),
        exhaustive(lambda: toy("granite_swa"), {"engine": "mesh", "tp": 2}),
        pytest.param(lambda: toy("olmo2"), {"engine": "mesh", "tp": 2}, id="gathered outputs on mesh"),
        exhaustive(lambda: toy("mamba"), {"dp": 2}),
    ],
)
def test_conversations_have_the_gradients_that_each_has_alone(make_config, settings):
    config = make_config()
    samples = make_conversations(LLAMA["vocab_size"])
    assert_gradients(config, samples, run_trace(layout(micro=2, **settings), config, samples))


@pytest.mark.parametrize("model_type", ["gemma3_text", "mamba2", "apertus"])
def test_random_weights_are_distributed_as_the_stock_ones(model_type):
    config = SPEC.toy({"model_type": model_type}, layers=2, heads=8)
    family = load_family(config)
    torch.manual_seed(0)

    for name, stock in stock_model(decode_special_floats(config)).state_dict().items():
        ours = torch.empty(stock.shape)
        fill_random([Piece.unsharded(family.upstream_name(name), ours)], family, seed=1)

        stock = stock.float()
        spread = stock.std(correction=0)
        # Four standard errors, of which those of the mean are the larger.
        allowed = 4 * spread * (2 / stock.numel()) ** 0.5 + 1e-6
        assert abs(ours.mean() - stock.mean()) <= allowed, name
        assert abs(ours.std(correction=0) - spread) <= allowed, name


def test_an_attention_keyword_that_is_not_modelled_is_refused():
    attend = transformers.AttentionInterface()[ENGINE_ATTENTION]
    states = torch.zeros(1, 1, 2, 4)
    with pytest.raises(UnmodelledAttention, match="position_bias"):
        attend(None, states, states, states, CausalMask(attention=print), position_bias=states)


def test_a_plan_style_that_is_not_modelled_is_refused():
    model = stock_model("llama")
    model.config.base_model_tp_plan = {"layers.*.mlp.up_proj": "diagonal"}
    with pytest.raises(UnusablePlan, match=r"layers.0.mlp.up_proj the style diagonal"):
        translate_plan(model, "model.layers")


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", {"rms_norm", "swiglu", "rotary"}),
        ("qwen3_moe", {"rms_norm", "rotary"}),
        # Gemma's norm adds 1 to its weight and its activation is GELU. Cohere rotates neighbouring channels.
        ("gemma2", {"rotary"}),
        ("cohere", {"swiglu"}),
    ],
)
def test_kernels_are_fused_only_where_the_code_is_llamas(model_type, expected):
    used = set()
    kernels = {name: lambda *_, name=name: used.add(name) for name in ("rms_norm", "swiglu", "rotary")}
    family = load_family(toy(model_type))
    model = family.build_plain()

    family.fuse(model, FusedKernels(**kernels))
    model(torch.zeros(1, 4, dtype=torch.long))

    assert used == expected


def test_a_toy_has_every_kind_of_layer():
    """The real model's first three layers are dense, and a toy of its first four would have one with experts."""
    config = toy("deepseek_v3", first_k_dense_replace=10)
    assert 0 < config["first_k_dense_replace"] < config["num_hidden_layers"]


def test_overrides_reach_the_text_model_of_a_wrapper():
    source = transformers.Gemma3Config().to_dict()

    merged = SPEC.merge(source, {"num_hidden_layers": 7, "sliding_window": 9})

    stock = transformers.AutoConfig.for_model(**merged)
    assert stock.text_config.layer_types == source["text_config"]["layer_types"][:7]
    assert stock.text_config.sliding_window == 9
    assert stock.vision_config.num_hidden_layers == source["vision_config"]["num_hidden_layers"]


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("mixtral", {"num_local_expert": 4}, "Did you mean num_local_experts"),
        ("mixtral", {"transformers_version": "4.51.0", "num_local_expert": 4}, "Did you mean num_local_experts"),
        ("mixtral", {"num_hidden_layers": 0}, "whole number from 1 up"),
        ("mixtral", {"attention_dropout": 1.5}, "from 0 to below 1"),
        ("mixtral", {"num_local_experts": "four"}, "num_local_experts"),
        ("gemma3_text", {"rope_theta": 5.0}, "for each kind of layer"),
        ("opt", {"layerdrop": 0.1}, "skips random layers"),
    ],
)
def test_an_override_that_would_be_ignored_or_fail_is_refused(model_type, overrides, message):
    with pytest.raises(InputError, match=message):
        SPEC.merge({"model_type": model_type}, overrides)


def test_the_identity_of_a_model_ignores_spelling_and_dropout():
    old_spelling = {"model_type": "mixtral", "rope_theta": 500.0, "num_experts": 4, "attention_dropout": 0.1}
    new_spelling = {"model_type": "mixtral", "rope_parameters": {"rope_theta": 500.0}, "num_local_experts": 4}

    assert SPEC.identity(old_spelling) == SPEC.identity(new_spelling)
    assert SPEC.identity(new_spelling) != SPEC.identity(new_spelling | {"rms_norm_eps": 0.1})


def test_an_override_may_name_a_key_that_only_the_models_code_reads():
    assert SPEC.merge({"model_type": "qwen3_moe"}, {"head_dim": 16})["head_dim"] == 16


def test_a_saved_config_with_an_infinity_loads(tmp_path):
    transformers.AutoConfig.for_model(**decode_special_floats(toy("mamba2"))).save_pretrained(tmp_path)

    config = SPEC.merge(read_json(tmp_path / "config.json"), {})

    assert load_family(config).config.time_step_limit[1] == math.inf


def test_parameters_without_a_gradient_are_frozen():
    """An engine would wait for the gradient of a sparse attention's index, and weight decay would shrink it."""
    with torch.device("meta"):
        model = load_family(toy("deepseek_v32")).build()

    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}

    assert frozen == {name for name, _ in model.named_parameters() if ".indexer." in name}
    assert frozen


@pytest.mark.parametrize(("name", "key"), [("causal-mixtral", "output_router_logits"), ("llama", "return_dict")])
def test_a_config_that_asks_for_other_outputs_trains_alike(name, key):
    config = CONFIGS[name] | {key: key != "return_dict"}
    samples = samples_for(name)
    assert_gradients(name, samples, run_trace(layout(micro=4), config, samples))


def test_ranks_that_compute_the_same_heads_drop_the_same_weights():
    """OLMo 2's plan gathers all heads on every rank. `run_trace` requires its replicated norms to agree to the bit."""
    config = LLAMA | {"model_type": "olmo2"}
    samples = samples_for("llama")

    with_dropout = run_trace(layout(tp=2, micro=4), config | {"attention_dropout": 0.3}, samples)

    without_dropout = mean_loss(with_weights(config, with_dropout.weights[0]), samples[:GLOBAL_BATCH])
    assert with_dropout.losses[0] != pytest.approx(without_dropout.item(), rel=1e-5)


def test_packing_is_refused_where_it_would_multiply_the_padding(xb):
    job = write_job(model={"config": CONFIGS["causal-qwen3_5"]}, data={"reset_attention_mask": True})
    assert "data.reset_attention_mask one long document" in xb("render", job).err


@pytest.mark.parametrize(
    ("model_type", "positions", "is_limit"),
    [("mpt", 2048, True), ("gptj", 2048, True), ("opt", 2048, True), ("olmo", 2048, False), ("bloom", 0, False)],
)
def test_a_table_of_positions_limits_the_sequence(model_type, positions, is_limit):
    sizes = SPEC.sizes(toy(model_type))
    assert (sizes.positions, sizes.positions_are_learned) == (positions, is_limit)


def test_a_model_with_code_of_its_own_is_not_taken_for_a_typo(xb, tmp_path):
    config = {"model_type": "internlm2", "auto_map": {"AutoModel": "modeling_internlm2.InternLM2Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    message = xb("render", "--set", f"model.source={tmp_path}").err

    assert "needs the code in the model's own folder" in message
