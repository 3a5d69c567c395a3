"""The rules that only the simulated GPU has."""

import pytest
import torch
from torch.nn import functional

from tests.simulator.rules import device_ones


def test_a_norm_refuses_weights_of_another_type():
    with pytest.raises(RuntimeError, match="expected scalar type BFloat16 but found Float"):
        functional.layer_norm(device_ones(2, 4, dtype=torch.bfloat16), (4,), device_ones(4))


def test_attention_keeps_no_scores_for_the_backward_pass():
    query = device_ones(1, 1, 512, 8).requires_grad_()
    before = torch.cuda.memory_allocated()
    result = functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    assert torch.cuda.memory_allocated() - before < 2 * result.nbytes


def flash_attention(query, key, value, **window):
    """Call torch's causal FlashAttention operator on tensors of shape (batch, tokens, heads, head size)."""
    tokens = query.shape[1]
    results = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=tokens,
        max_k=tokens,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        **window,
    )
    return results[0]


def test_flash_attention_has_torchs_results_and_gradients():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 12, heads, 8).half() for heads in (4, 2, 2)]
    on_device = [tensor.cuda().requires_grad_() for tensor in inputs]
    on_host = [tensor.float().requires_grad_() for tensor in inputs]
    mask = torch.ones(12, 12, dtype=torch.bool).tril().triu(-3)

    result = flash_attention(*on_device, window_size_left=3, window_size_right=0)
    heads_first = [tensor.transpose(1, 2) for tensor in on_host]
    expected = functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)

    gradients = torch.autograd.grad(result.square().sum(), on_device)
    expected_gradients = torch.autograd.grad(expected.square().sum(), on_host)
    actual = [tensor.float().cpu() for tensor in (result, *gradients)]
    torch.testing.assert_close(actual, [expected, *expected_gradients], atol=1e-2, rtol=2**-9)


@pytest.mark.parametrize(
    ("dtype", "head_size", "rule"), [(torch.float32, 8, "fp16 and bf16"), (torch.bfloat16, 12, "head size")]
)
def test_flash_attention_has_its_limits(dtype, head_size, rule):
    states = device_ones(1, 4, 2, head_size, dtype=dtype)
    with pytest.raises(RuntimeError, match=rule):
        flash_attention(states, states, states)


@pytest.mark.parametrize(
    ("offsets", "options", "longest", "rule"),
    [
        ([0, 1, 4], {"device": "cpu"}, 3, "on the device"),
        ([0, 1, 4], {"dtype": torch.int64}, 3, "int32"),
        ([1, 4], {}, 3, "from 0"),
        ([0, 1, 3], {}, 3, "number of tokens"),
        ([0, 1, 4], {}, 2, "longest sequence"),
    ],
)
def test_flash_attention_checks_the_offsets_of_joined_sequences(offsets, options, longest, rule):
    states = device_ones(4, 2, 8, dtype=torch.float16)
    offsets = torch.tensor(offsets, **{"device": "cuda", "dtype": torch.int32} | options)
    with pytest.raises(RuntimeError, match=rule):
        torch.ops.aten._flash_attention_forward(
            states, states, states, offsets, offsets, longest, longest, 0.0, is_causal=True, return_debug_mask=False
        )
