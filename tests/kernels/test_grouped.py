"""Grouped products on every platform, against one of torch's linear layers for each group."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from xbackend.backends.cpu import grouped as cpu_grouped
from xbackend.backends.cpu import onednn

from tests.backends.helpers import PLATFORMS, assert_same_output_and_gradients, load_backend
from xbackend import InputError
from xbackend.kernels.grouped import RowGroups, multiply_groups, reporting_flops
from xbackend.libraries.torch_compat import has_onednn_linear

UNEVEN = [3, 0, 1, 17, 0]


def make_inputs(counts, *, width=16, outputs=8, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    rows = torch.randn(sum(counts), width, dtype=dtype, device=device)
    weights = torch.randn(len(counts), outputs, width, dtype=dtype, device=device) / width
    return rows.requires_grad_(), weights.requires_grad_()


def apply_each_layer(rows, weights, counts):
    return torch.cat([functional.linear(*pair) for pair in zip(rows.split(counts), weights, strict=True)])


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("fused_kernels", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("counts", "width", "outputs"), [(UNEVEN, 16, 8), (UNEVEN, 3, 1), (UNEVEN, 1, 13), ([1], 8, 8), ([0, 0], 8, 8)]
)
def test_each_group_gets_its_own_layer(platform, fused_kernels, dtype, counts, width, outputs):
    rows, weights = make_inputs(counts, width=width, outputs=outputs, dtype=dtype)
    backend = load_backend(platform, fused_kernels=fused_kernels)
    actual = backend.grouped_linear(rows, weights, torch.tensor(counts))
    assert_same_output_and_gradients(actual, apply_each_layer(rows, weights, counts), [rows, weights])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_more_groups_than_a_kernel_takes(platform):
    counts = [0] * 1023 + [2, 1]
    rows, weights = make_inputs(counts)
    actual = load_backend(platform).grouped_linear(rows, weights, torch.tensor(counts))
    assert_same_output_and_gradients(actual, apply_each_layer(rows, weights, counts), [rows, weights])


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_weights_may_be_separate_matrices(platform, transposed):
    rows, weights = make_inputs(UNEVEN)
    matrices = list(weights.mT if transposed else weights)
    groups = RowGroups(torch.tensor(UNEVEN))
    actual = multiply_groups(rows, matrices, groups, load_backend(platform).fused.grouped, transposed=transposed)
    assert_same_output_and_gradients(actual, apply_each_layer(rows, weights, UNEVEN), [rows, weights])


@pytest.mark.skipif(not has_onednn_linear(), reason="this torch has no oneDNN")
def test_onednn_computes_groups_in_a_few_sizes(monkeypatch):
    counts = [5, 0, 16, 270, 9]
    rows, weights = make_inputs(counts, width=128, outputs=128)
    expected = apply_each_layer(rows, weights, counts)
    sizes = set()
    multiply = onednn.multiply

    def record(left, right):
        sizes.update(left.shape)
        return multiply(left, right)

    monkeypatch.setattr(onednn, "multiply", record)
    with onednn.use_onednn_matmul():
        actual = multiply_groups(rows, weights, RowGroups(torch.tensor(counts)), cpu_grouped.GROUPED_KERNELS)
        gradients = torch.autograd.grad(actual.square().sum(), [rows, weights])

    assert sizes == {16, 128, 288}
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.square().sum(), [rows, weights]))


def test_frozen_weights_keep_no_rows():
    rows, weights = make_inputs(UNEVEN)
    output = load_backend("cpu").grouped_linear(rows, weights.detach(), torch.tensor(UNEVEN))
    assert [saved.shape for saved in output.grad_fn.saved_tensors] == [weights.shape]


def test_the_reported_flops_and_those_on_the_meta_device_are_torchs_count():
    def count_flops(function, device):
        with FlopCounterMode(display=False) as counter:
            function(*make_inputs(UNEVEN, device=device)).sum().backward()
        return counter.get_total_flops()

    groups = RowGroups(torch.empty(len(UNEVEN), dtype=torch.int64, device="meta"))
    reported = []
    with reporting_flops(reported.append):
        on_meta = count_flops(lambda rows, weights: multiply_groups(rows, weights, groups, None), "meta")

    expected = count_flops(lambda rows, weights: apply_each_layer(rows, weights, UNEVEN), "cpu")
    assert on_meta == sum(reported) == expected


def test_tensors_that_do_not_fit_are_refused():
    rows, weights = make_inputs(UNEVEN)
    backend = load_backend("cpu")
    with pytest.raises(InputError, match=r"but got \(21, 16\), \(5, 16, 8\), \(5,\)"):
        backend.grouped_linear(rows, weights.mT, torch.tensor(UNEVEN))
    with pytest.raises(InputError, match="one dtype"):
        backend.grouped_linear(rows.half(), weights, torch.tensor(UNEVEN))
