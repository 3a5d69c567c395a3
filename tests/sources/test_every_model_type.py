"""For every causal model type of transformers: we read and write its files as it does, and every adapter counts."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from tests.sources.stock_folders import TOKENS, assert_same_tensors, read_tensors, save_stock_model, toy_config
from xbackend.errors import InputError
from xbackend.family import named_tensors
from xbackend.job.lora import LoraSettings
from xbackend.job.stored import stored_weights
from xbackend.modeling.lora import LoraFamily
from xbackend.modeling.stored_tensors import read_region
from xbackend.modeling.weights import fill_pretrained
from xbackend.pieces import Piece
from xbackend.spec.registry import family_spec

pytestmark = pytest.mark.exhaustive

SPEC = family_spec("causal")


@pytest.fixture(params=SPEC.list_fallback_types())
def model_type(request):
    return request.param


def load_toy_family(model_type):
    try:
        config = toy_config(model_type)
        return config, SPEC.load(config, "fp32")
    except InputError as refusal:
        pytest.skip(f"the family refuses it: {refusal}")


def read_in_parts(family, folder):
    """Return the model's tensors as the job's loader reads them, each in several pieces."""
    weights = {}
    pieces = []
    for name, meta in named_tensors(family.skeleton.model, family).items():
        if name not in family.stored_form.idle_names:
            weights[name] = torch.zeros(meta.shape, dtype=meta.dtype)
            whole = Piece.unsharded(name, weights[name])
            pieces += whole.split_rows(meta.numel() // 3) if meta.ndim else [whole]
    fill_pretrained(pieces, family, Path(folder))
    return weights


def test_files_are_read_and_written_as_transformers_does(model_type):
    if model_type == "emu3":
        pytest.skip("its image tokenizer normalizes 32 groups of channels, and cannot be built at toy size")
    config, family = load_toy_family(model_type)
    form = family.stored_form
    state = save_stock_model(config, "source").state_dict()

    weights = read_in_parts(family, "source")
    assert_same_tensors(weights, {name: state[form.name_in_wrapper(name)] for name in weights})

    stored = stored_weights(Path("source"))
    written = {name: read_region(stored[name]) for name in form.find_carried(stored)}
    for group in form.group_for_saving(list(weights)):
        written |= group.convert({name: weights[name] for name in group.names})
    assert_same_tensors(written, read_tensors("source"))

    if form.carried_parts:
        assert form.draw_carried(seed=0).keys() == set(form.find_carried(stored))

    family.write_config(Path("export"), torch.float32)
    exported = AutoConfig.from_pretrained("export")
    original = AutoConfig.from_pretrained("source")
    assert exported.architectures == original.architectures
    original_rope = getattr(original.get_text_config(), "rope_parameters", None) or {}
    for key, value in original_rope.items():
        assert exported.get_text_config().rope_parameters[key] == value


def test_every_default_adapter_is_in_the_forward_pass(model_type):
    _, base = load_toy_family(model_type)
    family = LoraFamily(base, LoraSettings(rank=2, alpha=2))
    model = family.build_plain().requires_grad_(True)
    model(input_ids=TOKENS, use_cache=False).logits.sum().backward()

    # Text does not reach some layers, such as those of cross-attention.
    tensors = named_tensors(model, family)
    reached = [family.find_adapted(name) for name, tensor in tensors.items() if tensor.grad is not None]
    adapted = [layer for layer in reached if layer]
    assert adapted
    assert [layer for layer in adapted if tensors[f"{layer}.lora_B.weight"].grad is None] == []
