"""A half-precision weight's gradients add up in fp32, on every version of torch."""

import torch

from xbackend.engines.gradients import accumulate_in_fp32


def test_small_gradients_are_not_lost_beside_a_large_one():
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    accumulate_in_fp32(weight)

    for _update in range(2):
        weight.grad = None
        # In bf16, 256 + 1 is 256.
        for gradient in (256, 1, 1, 1):
            (weight * gradient).sum().backward()

        assert weight.grad.dtype == torch.float32
        assert weight.grad.tolist() == [259, 259]
