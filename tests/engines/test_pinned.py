import pytest
import torch

from xbackend.engines.pinned import host_bytes, host_tensors
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_the_blocks_of_wan_14b_take_hardly_more_than_their_size():
    block = [meta(5120, 5120)] * 8 + [meta(13824, 5120)] * 2 + [meta(5120)] * 15 + [meta(13824)]
    weights = block * 40
    assert host_bytes(weights) == pytest.approx(sum(weight.nbytes for weight in weights), rel=0.02)


def test_packed_tensors_are_zeros_of_their_own():
    likes = [meta(3, 5), meta(0), meta(7, dtype=torch.float8_e4m3fn), meta(dtype=torch.float32), meta(100, 3)]
    tensors = host_tensors(backend_spec("cpu").load(Intents()), likes)
    assert [(tensor.shape, tensor.dtype) for tensor in tensors] == [(like.shape, like.dtype) for like in likes]
    for number, tensor in enumerate(tensors):
        assert not tensor.float().any()
        tensor.fill_(number + 1)
    assert all((tensor.float() == number + 1).all() for number, tensor in enumerate(tensors))
