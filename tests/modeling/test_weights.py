"""Pieces get the same starting weights however a tensor is cut, and files that do not fit are refused."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.harness import load_family
from tests.jobs import CONFIGS
from tests.reference import scattered, stock_model
from xbackend.errors import InputError
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.pieces import Piece

#: A tensor of this shape is drawn in several blocks.
FULL_SHAPE = (700, 1000)


def empty_pieces(model):
    """Return an unfilled, unsharded fp32 piece for each of the model's parameters."""
    return [Piece.unsharded(name, torch.empty(parameter.shape)) for name, parameter in model.named_parameters()]


def draw_box(name="lm_head.weight", seed=0, offset=(0, 0), size=FULL_SHAPE):
    """Return the box at `offset` of the random Llama tensor `name`."""
    piece = Piece(name, "weight", full_shape=FULL_SHAPE, offset=offset, view=torch.empty(size))
    fill_random([piece], load_family("llama"), seed)
    return piece.view


def test_any_box_of_a_random_tensor_can_be_drawn_alone():
    full = draw_box()
    box = draw_box(offset=(250, 30), size=(300, 7))
    assert torch.equal(box, full[250:550, 30:37])

    distinct_rows = full.unique(dim=0)
    assert len(distinct_rows) == len(full)
    assert not torch.equal(full, draw_box(seed=1))
    assert not torch.equal(full, draw_box(name="other.weight"))


def save_in_shards(model):
    model.save_pretrained("model", max_shard_size="20KB")


def save_without_prefix(model):
    """GPT-2 is published like this: its names lack the "transformer." that the model with a head gives them."""
    model.transformer.save_pretrained("model")


@pytest.mark.parametrize("save", [save_in_shards, save_without_prefix])
def test_published_layouts_load(save):
    model = scattered(stock_model("gpt2")).bfloat16()
    save(model)

    pieces = empty_pieces(model)
    fill_pretrained(pieces, load_family("gpt2"), Path("model"))
    for piece in pieces:
        expected = model.get_parameter(piece.name).float()
        assert torch.equal(piece.view, expected), piece.name


def test_missing_or_mismatched_weights_are_refused():
    family = load_family("llama")
    pieces = empty_pieces(stock_model("llama"))

    def get_load_error():
        with pytest.raises(InputError) as caught:
            fill_pretrained(pieces, family, Path())
        return str(caught.value)

    def save_llama_with(**changes):
        model = stock_model(CONFIGS["llama"] | changes)
        save_file(model.state_dict(), "model.safetensors")

    assert "has no model.safetensors" in get_load_error()

    Path("model.safetensors").write_bytes(b"cut short")
    assert "cannot be read" in get_load_error()

    save_llama_with(num_hidden_layers=4)
    assert "no weights for model.layers.4." in get_load_error()

    save_llama_with(vocab_size=99)
    assert "has the shape (99, 32), but the model needs (67, 32)" in get_load_error()
