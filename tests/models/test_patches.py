"""A patch embedding computes the same when its convolution is run as a linear layer."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from xbackend.models.patches import ConvolutionAsLinear

from tests.backends.helpers import assert_same_output_and_gradients


@pytest.mark.parametrize(("convolution", "patch"), [(torch.nn.Conv2d, (2, 2)), (torch.nn.Conv3d, (1, 2, 2))])
def test_a_patch_embedding_runs_as_a_linear_layer_with_the_convolutions_gradients(convolution, patch):
    embedding = convolution(4, 8, kernel_size=patch, stride=patch)
    patches = torch.randn(6, 4, *patch, requires_grad=True)
    inputs = [patches, *embedding.parameters()]

    with FlopCounterMode(display=False) as counter, ConvolutionAsLinear():
        actual = embedding(patches)

    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.addmm]
    assert_same_output_and_gradients(actual, embedding(patches), inputs)
