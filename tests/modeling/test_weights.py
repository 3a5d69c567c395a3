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


def whole_pieces(model):
    return [
        Piece(key, "weight", tuple(p.shape), (0,) * p.ndim, torch.empty(p.shape)) for key, p in model.named_parameters()
    ]


def drawn(name="lm_head.weight", seed=0, offset=(0, 0), size=(700, 1000)):
    view = torch.empty(size)
    fill_random([Piece(name, "weight", (700, 1000), offset, view)], load_family("llama"), seed)
    return view


def test_any_box_of_a_random_tensor_can_be_drawn_alone():
    whole = drawn()
    assert torch.equal(drawn(offset=(250, 30), size=(300, 7)), whole[250:550, 30:37])
    assert len(whole.unique(dim=0)) == 700
    assert not torch.equal(whole, drawn(seed=1))
    assert not torch.equal(whole, drawn(name="other.weight"))


@pytest.mark.parametrize(
    "save",
    [
        lambda model: model.save_pretrained("model", max_shard_size="20KB"),
        lambda model: model.transformer.save_pretrained("model"),  # As GPT-2 is published: without the prefix.
    ],
)
def test_published_layouts_load(save):
    model = scattered(stock_model("gpt2")).bfloat16()
    save(model)
    pieces = whole_pieces(model)
    fill_pretrained(pieces, load_family("gpt2"), Path("model"))
    assert all(torch.equal(piece.view, model.get_parameter(piece.name).float()) for piece in pieces)


def test_missing_or_unfit_weights_never_become_random_ones():
    family, pieces = load_family("llama"), whole_pieces(stock_model("llama"))

    def refusal():
        with pytest.raises(InputError) as caught:
            fill_pretrained(pieces, family, Path())
        return str(caught.value)

    assert "has no model.safetensors" in refusal()
    Path("model.safetensors").write_bytes(b"cut short")
    assert "cannot be read" in refusal()
    save_file(stock_model(CONFIGS["llama"] | {"num_hidden_layers": 4}).state_dict(), "model.safetensors")
    assert "no weights for model.layers.4." in refusal()
    save_file(stock_model(CONFIGS["llama"] | {"vocab_size": 99}).state_dict(), "model.safetensors")
    assert "has the shape (99, 32), but the model needs (67, 32)" in refusal()
