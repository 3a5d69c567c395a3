import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from xbackend.models.patches import ConvolutionAsLinear


@pytest.mark.parametrize(("kind", "patch"), [(torch.nn.Conv2d, (2, 2)), (torch.nn.Conv3d, (1, 2, 2))])
def test_a_patch_embedding_runs_as_a_linear_layer_with_the_convolutions_gradients(kind, patch):
    embedding = kind(4, 8, kernel_size=patch, stride=patch)
    patches = torch.randn(6, 4, *patch, requires_grad=True)
    inputs = [patches, *embedding.parameters()]

    with FlopCounterMode(display=False) as counter, ConvolutionAsLinear():
        result = embedding(patches)

    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.addmm]
    expected = embedding(patches)
    made = [result, *torch.autograd.grad(result.square().sum(), inputs)]
    wanted = [expected, *torch.autograd.grad(expected.square().sum(), inputs)]
    torch.testing.assert_close(made, wanted)
