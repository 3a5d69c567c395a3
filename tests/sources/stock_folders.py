"""Toy-sized models of any type as `save_pretrained` writes them, and the tensors in such folders."""

import warnings
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers import AutoModelForImageTextToText as AutoWrapper

from tests.checkpoint.exports import export
from tests.reference import scattered
from xbackend.libraries.transformers_conversion_compat import decode_special_floats
from xbackend.spec.registry import family_spec

#: Tokens that mean nothing special to any toy model.
TOKENS = torch.tensor([[17, 40, 9, 63, 25, 11, 52, 33, 20, 45, 14, 58]])


def toy_config(model_type, layers=2):
    return family_spec("causal").toy({"model_type": model_type}, layers, 2)


def save_stock_model(config, folder, **save_options):
    """Save the whole model that `config` describes, with no constant weight or router bias, and return it."""
    stock_config = AutoConfig.for_model(**decode_special_floats(config))
    is_wrapper = type(stock_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    torch.manual_seed(0)
    model = scattered((AutoWrapper if is_wrapper else AutoModelForCausalLM).from_config(stock_config))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
    model.save_pretrained(folder, **save_options)
    return model


def read_tensors(folder):
    """Return the tensors of all the safetensors files in `folder`."""
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def assert_same_tensors(actual, expected):
    """Assert that two sets of tensors have the same names, types and bits."""
    assert actual.keys() == expected.keys(), sorted(actual.keys() ^ expected.keys())
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def load_stock(folder, auto_class=AutoModelForCausalLM):
    """Return the model in `folder` in fp32, and assert that transformers finds every tensor that it needs."""
    model, report = auto_class.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def compute_logits(model):
    return model.eval()(input_ids=TOKENS, use_cache=False).logits


def train(xb, *arguments):
    """Run `xb train` on ./job.toml, and assert that it succeeds."""
    result = xb("train", "job.toml", *arguments)
    assert result.status == 0, result.err


def assert_adapter_equals_merge(xb, auto_class=AutoModelForCausalLM):
    """Export ./run both ways, and assert that PEFT computes with the adapter on ./base what the merged model does."""
    if not Path("adapter").exists():
        export(xb, "run", "adapter")
        export(xb, "run", "merged", "--merge")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(load_stock("base", auto_class), "adapter")

    merged_logits = compute_logits(load_stock("merged", auto_class))
    torch.testing.assert_close(compute_logits(adapted), merged_logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(merged_logits, compute_logits(load_stock("base", auto_class)), atol=1e-2)
