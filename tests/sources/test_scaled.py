"""A source in block-wise float8 or in MXFP4 has the values that transformers dequantizes it to."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from tests.checkpoint.exports import export
from tests.checkpoint.published import read_json
from tests.experts.test_files import BIASED, SQUARE_GPT_OSS
from tests.sources.folders import build_starting_model, edit_json, edit_tensors, job_on
from tests.sources.stock_folders import assert_same_tensors, load_stock, save_stock_model, train
from xbackend.errors import InputError
from xbackend.job.stored import stored_weights
from xbackend.modeling.stored_tensors import read_region

BLOCK = [4, 8]


def quantize_to_fp8(tensors):
    quantized = dict(tensors)
    for name, tensor in tensors.items():
        if "_proj" in name:
            blocks = [-(-size // block) for size, block in zip(tensor.shape, BLOCK, strict=True)]
            quantized[name] = tensor.to(torch.float8_e4m3fn)
            quantized[f"{name}_scale_inv"] = torch.rand(blocks) + 0.5
    return quantized


def quantize_to_mxfp4(tensors):
    quantized = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 3:
            experts, inputs, outputs = quantized.pop(name).shape
            blocks = (experts, outputs, inputs // 32)
            quantized[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            quantized[f"{name}_scales"] = torch.randint(120, 125, blocks, dtype=torch.uint8)
    return quantized


def save_fp8(config=BIASED):
    save_stock_model(config, "base")
    edit_tensors(quantize_to_fp8)
    edit_json("base/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    job_on()
    return FineGrainedFP8Config(weight_block_size=tuple(BLOCK), dequantize=True)


def save_mxfp4():
    save_stock_model(SQUARE_GPT_OSS | {"intermediate_size": 64}, "base")
    edit_tensors(quantize_to_mxfp4)
    edit_json("base/config.json", quantization_config={"quant_method": "mxfp4"})
    job_on()
    return Mxfp4Config(dequantize=True)


@pytest.mark.parametrize("save", [save_fp8, save_mxfp4])
def test_the_weights_are_those_that_transformers_dequantizes(save):
    stock = AutoModelForCausalLM.from_pretrained("base", quantization_config=save(), dtype=torch.float32)
    assert_same_tensors(build_starting_model().state_dict(), stock.state_dict())


def test_a_block_at_the_edge_of_a_matrix_may_be_smaller():
    """DeepSeek-V3 has such a matrix, of 576 rows in blocks of 128."""
    save_fp8(BIASED | {"kv_lora_rank": 10})
    tensor = stored_weights(Path("base"))["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"]
    codes, scales = (read_region(part).float() for part in tensor.derivation.parts)
    assert codes.shape == (14, 32)

    expected = codes * torch.kron(scales, torch.ones(BLOCK))[:14]
    assert torch.equal(read_region(tensor, (slice(3, 14), slice(5, 20))), expected[3:14, 5:20])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {name: tensors[name] for name in tensors if "o_proj.weight_" not in name},
            "but has no model.",
        ),
        (lambda tensors: {name: tensors[name][:1] if "_inv" in name else tensors[name] for name in tensors}, "block"),
    ],
)
def test_scales_that_are_missing_or_do_not_fit_are_refused(xb, change, message):
    save_fp8()
    edit_tensors(change)
    result = xb("check", "job.toml")
    assert result.status != 0
    assert message in " ".join(result.out.split())


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_float8_with_one_scale_for_each_tensor_is_not_taken_for_damaged(suffix):
    Path("base").mkdir()
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    Path("base/config.json").write_text(json.dumps(config))
    tensors = {"q_proj.weight": torch.ones(256, 8).to(torch.float8_e4m3fn), f"q_proj.weight{suffix}": torch.ones(())}
    save_file(tensors, "base/model.safetensors")

    with pytest.raises(InputError, match=r"not block-wise.* Name the original model"):
        stored_weights(Path("base"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("save", [save_fp8, save_mxfp4])
def test_such_a_source_verifies_and_its_export_is_plain(xb, save):
    save()
    result = xb("verify", "job.toml")
    assert result.status == 0, result.out + result.err

    train(xb)
    export(xb, "run", "out")
    assert "quantization_config" not in read_json("out/config.json")
    load_stock("out")
