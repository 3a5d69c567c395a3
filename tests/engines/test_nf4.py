"""QLoRA trains as transformers and PEFT do on a base that bitsandbytes has quantized to NF4."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.checkpoint.runs import train
from tests.harness import run_trace, spawn, started
from tests.jobs import CONFIGS, LORA, column, exhaustive, layout
from tests.planner.jobs import FIXED, as_set_flags, llama_7b
from tests.reference import global_batches, mean_loss, parameters, samples_for, scattered, stock_model
from tests.sources.folders import (
    build_starting_model,
    check_findings,
    edit_json,
    edit_tensors,
    loss_and_gradients,
    save_adapter,
    save_model,
    total_norm,
)
from xbackend.errors import InputError
from xbackend.family import DTYPES
from xbackend.training.batches import build_micro_batches

QLORA = ("lora.rank=2", "memory.frozen_dtype=nf4")
#: The rows of the "narrow" models are not whole blocks. Those of the "wide" ones are, on each of two ranks.
#: No width is 32, 48 or 96, for which bitsandbytes 0.50 itself takes the wrong scales on CPUs with AVX-512.
WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
MODELS = {
    "narrow llama": CONFIGS["llama"] | {"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 44},
    "wide llama": CONFIGS["llama"] | WIDE | {"num_hidden_layers": 2},
    "narrow gpt2": CONFIGS["gpt2"] | {"n_layer": 2, "n_embd": 24, "n_inner": 44},
    "wide gpt2": CONFIGS["gpt2"] | {"n_layer": 2, "n_embd": 128},
}


def load_in_4_bits(folder="base", dtype=torch.float32, **options):
    """Load a folder with transformers, which quantizes it unless it is quantized already."""
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, **options)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=settings, device_map="cpu")
    # In evaluation mode, bitsandbytes may pick a CPU kernel that rounds to bf16.
    return model.train()


def save_base(config):
    torch.manual_seed(0)
    scattered(stock_model(config)).save_pretrained("base")
    return Path("base").resolve()


def build_stock_qlora(weights):
    """Return PEFT's LoRA on ./base in 4 bits, with the LoRA matrices that are in `weights`."""
    targets = [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]
    config = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules=targets)
    model = peft.get_peft_model(load_in_4_bits(), config).get_base_model()
    for name, parameter in parameters(model).items():
        if parameter.requires_grad:
            parameter.data.copy_(torch.from_numpy(weights[name]))
    return model


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("narrow llama", {"engine": "mesh", "swap_blocks": 1}),
        exhaustive("wide gpt2", {"tp": 2}),
        exhaustive("narrow gpt2", {"engine": "deepspeed", "dp": 2, "zero": 2, "recompute": "selective"}),
        exhaustive("wide llama", {"engine": "mesh", "tp": 2, "dp": 2}),
        exhaustive("wide llama", {"tp": 2, "pp": 2, "sequence_parallel": True, "recompute": "full"}),
        exhaustive("wide llama", {"cp": 2}),
        exhaustive("narrow llama", {"engine": "deepspeed", "pp": 2}),
    ],
    ids=str,
)
def test_losses_and_gradients_are_those_of_peft_on_a_4_bit_base(model, settings):
    config = MODELS[model]
    samples = samples_for("llama")

    trace = run_trace(layout(micro=2, lora=LORA, frozen_dtype="nf4", **settings), config, samples, save_base(config))

    for update, batch in enumerate(global_batches(samples)):
        stock = build_stock_qlora(trace.weights[update])
        loss = mean_loss(stock, batch)
        loss.backward()
        assert trace.losses[update] == pytest.approx(loss.item(), rel=1e-5)

        expected = {name: weight.grad for name, weight in parameters(stock).items() if weight.requires_grad}
        assert trace.grads[update].keys() == expected.keys()
        for name, gradient in expected.items():
            error = (torch.from_numpy(trace.grads[update][name]) - gradient).norm()
            assert error <= 1e-5 * gradient.norm() + 1e-7 * total_norm(expected), name


def _watch_loaded_weights(rank_info, job, config, folder):
    """Run a backward pass, and return the NF4 matrices that had memory whenever a trained weight got its gradient."""
    with started(rank_info, job, config, folder) as (family, _, engine):
        tensors = engine.layout.tensors
        moments = []

        def record(gradient):
            loaded = {}
            for name, local in tensors.items():
                if local.nf4 is not None and local.tensor.untyped_storage().nbytes() > 0:
                    # NumPy gets a copy, since torch can no longer free a storage that it has shared with NumPy.
                    loaded[name] = local.tensor.float().clone().numpy()
            moments.append(loaded)

        for local in tensors.values():
            if local.is_trained:
                local.tensor.register_hook(record)
        engine.backward(build_micro_batches(job, family, samples_for("llama"), 0, 1))
        return moments


@pytest.mark.parametrize("precision", ["bf16", exhaustive("fp16"), exhaustive("fp32")])
def test_one_block_at_a_time_is_dequantized_to_exactly_the_values_of_transformers(precision):
    config = MODELS["wide llama"]
    job = layout(micro=8, precision=precision, lora=LORA, frozen_dtype="nf4")
    (moments,) = spawn(1, _watch_loaded_weights, job, config, save_base(config))

    expected = {}
    for name, module in load_in_4_bits(dtype=DTYPES[precision]).named_modules():
        if isinstance(module, Linear4bit):
            expected[f"{name}.weight"] = dequantize_4bit(module.weight.data, module.weight.quant_state).float()

    assert {name for loaded in moments for name in loaded} == expected.keys()
    for loaded in moments:
        assert len(loaded) == len(expected) / config["num_hidden_layers"]
        for name, values in loaded.items():
            assert torch.equal(torch.from_numpy(values), expected[name]), name


def test_a_layout_that_would_split_blocks_is_refused_before_launch(xb):
    save_model(**WIDE)
    findings = check_findings(xb, *QLORA, "parallel.tp=4", "cluster.devices_per_node=4")
    assert "128 attention channels or its 128 feed-forward units" in findings
    assert "Use parallel.tp = 2." in findings
    assert check_findings(xb, *QLORA, "parallel.tp=2", "cluster.devices_per_node=2") == ""


@pytest.mark.exhaustive
def test_the_workers_refuse_to_split_blocks_of_a_family_that_states_no_widths():
    with pytest.raises(InputError, match=r"would split those of .*o_proj"):
        run_trace(layout(tp=2, lora=LORA, frozen_dtype="nf4"), "llama", samples_for("llama"))


def remove_the_dequantizing_kernel():
    import bitsandbytes.functional

    def fail(*arguments):
        raise NotImplementedError("no kernel for this device")

    bitsandbytes.functional.dequantize_4bit = fail


def test_a_device_without_the_kernel_is_refused(xb):
    save_model()
    error = train(xb, *QLORA, fault=remove_the_dequantizing_kernel, status=2).err
    assert "needs bitsandbytes, which does not work on" in error
    assert "no kernel for this device" in error


@pytest.mark.exhaustive
def test_the_plan_counts_the_bytes_that_bitsandbytes_stores(xb):
    def plan_weight_bytes(*settings):
        result = xb("plan", llama_7b(), "--json", *as_set_flags(*FIXED, "lora.rank=8", *settings))
        return json.loads(result.out)["candidates"][0]["stages"][0]["weights"]

    block_elements = 4 * 4096 * 4096 + 3 * 4096 * 11008
    # Against float8's byte, an element takes half a byte, and its 64th of an fp32 scale.
    saved = plan_weight_bytes("memory.frozen_dtype=float8") - plan_weight_bytes("memory.frozen_dtype=nf4")
    assert saved == pytest.approx(32 * block_elements * (1 - 0.5 - 4 / 64))


def assert_update_is_stock(step, adapter):
    """Require that an update of ./run had the loss and gradient norm of PEFT's `adapter` on ./base in 4 bits."""
    stock = peft.PeftModel.from_pretrained(load_in_4_bits(), adapter, is_trainable=True)
    loss, gradients = loss_and_gradients(stock.train())
    assert column("loss")[step - 1] == pytest.approx(loss, rel=1e-5)
    assert column("grad_norm")[step - 1] == pytest.approx(total_norm(gradients).item(), rel=1e-5)


@pytest.mark.exhaustive
def test_a_run_resumes_in_another_layout_and_merges_into_the_unquantized_source(xb):
    save_model(**WIDE)
    train(xb, *QLORA, "train.steps=2")
    assert xb("export", "run", "adapter").status == 0
    merging = xb("export", "run", "merged", "--merge")
    assert "as model.source holds them" in merging.err

    train(xb, *QLORA, "train.steps=3", "parallel.tp=2", "parallel.engine=mesh", devices=2)
    assert_update_is_stock(3, "adapter")

    unquantized = AutoModelForCausalLM.from_pretrained("base")
    expected = peft.PeftModel.from_pretrained(unquantized, "adapter").merge_and_unload()
    torch.testing.assert_close(load_file("merged/model.safetensors"), dict(expected.state_dict()))


def verify(xb, *settings):
    result = xb("verify", "job.toml", "--platform", "cpu", *as_set_flags(*QLORA, *settings))
    assert result.status == 0, result.out + result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "precision"), [("gpt2", "fp32"), ("llama", "bf16")])
def test_verify_rounds_its_reference_alike(xb, name, precision):
    save_model(name)
    verify(xb, f"train.precision={precision}")


@pytest.mark.exhaustive
def test_a_rehearsal_widens_its_toy_to_whole_blocks(xb):
    save_model(**WIDE)
    result = xb("train", "job.toml", "--rehearse", "--devices", 2, *as_set_flags(*QLORA, "parallel.tp=2"))
    assert result.status == 0, result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_a_simulated_device_trains_as_stock_qlora(simulated, platform):
    save_model(**WIDE)
    save_adapter()
    settings = ("lora.adapter=adapter", "memory.frozen_dtype=nf4", "memory.swap_blocks=1", "parallel.tp=2")
    simulated(platform).xb("train", "job.toml", *as_set_flags(*settings, "train.precision=fp32", "train.steps=1"))
    assert_update_is_stock(1, "adapter")


def quantize_the_source(**options):
    """Replace ./base with what transformers saves of it in 4 bits."""
    load_in_4_bits(**options).save_pretrained("quantized")
    shutil.rmtree("base")
    Path("quantized").rename("base")


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("double_quantization", [True, exhaustive(False)])
def test_a_source_in_nf4_is_trained_on_as_it_is(xb, double_quantization):
    save_model(**WIDE)
    save_adapter()
    quantize_the_source(bnb_4bit_use_double_quant=double_quantization)
    settings = ("lora.adapter=adapter", "memory.frozen_dtype=nf4")

    assert check_findings(xb, *settings) == ""
    train(xb, *settings, "train.steps=1")
    assert_update_is_stock(1, "adapter")


@pytest.mark.exhaustive
def test_a_source_in_nf4_is_verified_resumed_and_merged_as_it_is_dequantized(xb):
    save_model(**WIDE)
    quantize_the_source(bnb_4bit_use_double_quant=True)
    verify(xb)

    train(xb, *QLORA, "train.steps=2")
    assert xb("export", "run", "merged", "--merge").status == 0
    train(xb, *QLORA, "train.steps=3", "parallel.tp=2", devices=2)
    loss, _ = loss_and_gradients(AutoModelForCausalLM.from_pretrained("merged"))
    assert column("loss")[2] == pytest.approx(loss, rel=1e-5)


def test_a_source_whose_rows_are_not_whole_blocks_gets_the_right_scales():
    save_model()
    original = load_file("base/model.safetensors")
    quantize_the_source()

    weights = parameters(build_starting_model(*QLORA))
    for name in (name for name in original if name.endswith("_proj.weight")):
        expected = dequantize_4bit(*quantize_4bit(original[name].view(-1, 64), quant_type="nf4"))
        assert torch.equal(weights[name].view(-1, 64), expected), name


def test_other_quantized_sources_and_other_jobs_are_refused(xb):
    save_model(**WIDE)
    quantize_the_source(llm_int8_skip_modules=["lm_head", "model.layers.1.mlp.up_proj"])
    assert "leaves model.layers.1.mlp.up_proj.weight unquantized" in check_findings(xb, *QLORA)
    assert 'set memory.frozen_dtype = "nf4"' in check_findings(xb, "lora.rank=2")

    edit_tensors(lambda tensors: {name: tensor for name, tensor in tensors.items() if "q_proj.weight.abs" not in name})
    assert "has no model.layers.0.self_attn.q_proj.weight.absmax" in check_findings(xb, *QLORA)

    edit_json("base/config.json", quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"})
    assert "only bitsandbytes' NF4" in check_findings(xb, *QLORA)
