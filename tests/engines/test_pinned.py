"""Host tensors are packed into blocks of pinned memory, with little waste and no overlap."""

import pytest
import torch

from xbackend.engines.pinned import allocate_pinned_tensors, count_pinned_bytes
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def template(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_the_blocks_of_wan_14b_take_hardly_more_than_their_size():
    attention_matrices = [template(5120, 5120)] * 8
    mlp_matrices = [template(13824, 5120)] * 2
    vectors = [template(5120)] * 15 + [template(13824)]
    weights = (attention_matrices + mlp_matrices + vectors) * 40

    assert count_pinned_bytes(weights) == pytest.approx(sum(weight.nbytes for weight in weights), rel=0.02)


def test_packed_tensors_are_zeros_that_share_no_memory():
    templates = [
        template(3, 5),
        template(0),
        template(7, dtype=torch.float8_e4m3fn),
        template(dtype=torch.float32),
        template(100, 3),
    ]

    tensors = allocate_pinned_tensors(backend_spec("cpu").load(Intents()), templates)

    for tensor, expected in zip(tensors, templates, strict=True):
        assert tensor.shape == expected.shape
        assert tensor.dtype == expected.dtype
    for number, tensor in enumerate(tensors, start=1):
        assert not tensor.float().any()
        tensor.fill_(number)
    for number, tensor in enumerate(tensors, start=1):
        assert (tensor.float() == number).all()
