"""The CPU's own kernels agree with transformers', and its own collectives with gloo's."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb
from xbackend.backends.cpu.kernels import KERNELS
from xbackend.backends.cpu.onednn import use_onednn_matmul

from tests.backends.helpers import load_backend
from tests.harness import spawn
from xbackend.libraries.torch_compat import has_onednn_linear

EPS = 0.1
#: (batch, heads, sequence, head size)
STATES_SHAPE = (2, 3, 5, 16)
COS, SIN = torch.randn(2, 1, 5, 16, generator=torch.Generator().manual_seed(1))


def our_rms_norm(hidden, weight):
    return KERNELS.rms_norm(hidden, weight, EPS)


def stock_rms_norm(hidden, weight):
    return torch.func.functional_call(LlamaRMSNorm(16, eps=EPS), {"weight": weight}, hidden)


def stock_swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def our_rotary(states):
    return KERNELS.rotary(states, COS[None].to(states.dtype), SIN[None].to(states.dtype))


def stock_rotary(states):
    query, _key = apply_rotary_pos_emb(states, states, COS, SIN)
    return query


class KernelCase(NamedTuple):
    ours: Callable
    stock: Callable
    input_shapes: list


KERNEL_CASES = {
    "rms_norm": KernelCase(our_rms_norm, stock_rms_norm, [STATES_SHAPE, (16,)]),
    "swiglu": KernelCase(KERNELS.swiglu, stock_swiglu, [STATES_SHAPE, STATES_SHAPE]),
    "rotary": KernelCase(our_rotary, stock_rotary, [STATES_SHAPE]),
}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_a_kernel_has_the_stock_result_and_gradients(name, dtype, tolerance):
    case = KERNEL_CASES[name]
    torch.manual_seed(0)
    # The gradient is transposed, as attention hands it back.
    output_gradient = torch.randn(2, 5, 3, 16).to(dtype).transpose(1, 2)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in case.input_shapes]
    fp32_inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]

    output = case.ours(*inputs)
    gradients = torch.autograd.grad(output, inputs, output_gradient)

    stock_output = case.stock(*fp32_inputs)
    stock_gradients = torch.autograd.grad(stock_output, fp32_inputs, output_gradient.float())
    for actual, expected in zip([output, *gradients], [stock_output, *stock_gradients], strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < tolerance


def test_a_kernel_leaves_mixed_types_to_the_stock_module():
    assert KERNELS.rms_norm(torch.ones(2, 4).bfloat16(), torch.ones(4), 1e-6) is None


def compute_products(dtype):
    """Return a linear layer's output and gradients, and two products that are added to a matrix."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    hidden = random(2, 200, 96).requires_grad_()
    weight = random(300, 96).requires_grad_()
    bias = random(600).requires_grad_()
    output = torch.nn.functional.linear(hidden, weight, bias[::2])
    gradients = torch.autograd.grad(output.square().sum(), [hidden, weight, bias])

    total = random(2100, 600)
    left = random(64, 2100)
    right = random(64, 1200)
    accumulated = total.addmm_(left.t(), right[:, ::2], alpha=0.5)
    scaled = torch.addmm(total, left.t(), right[:, :600], beta=2)
    return [output.detach(), *gradients, accumulated, scaled]


def _try_onednn(rank_info):
    """Return the largest error of fp32 against fp64, and how many products went to oneDNN."""
    with torch.profiler.profile() as profile:
        with use_onednn_matmul():
            in_fp32 = compute_products(torch.float32)
            in_fp64 = compute_products(torch.float64)
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                torch.ones(256, 256) @ torch.ones(255, 256)
        compute_products(torch.float32)  # Outside the context, these must add no calls.

    errors = [relative_error(actual, expected) for actual, expected in zip(in_fp32, in_fp64, strict=True)]
    operators = [event.name for event in profile.events()]
    return max(errors), operators.count("mkldnn::_linear_pointwise")


@pytest.mark.skipif(not has_onednn_linear(), reason="this torch has no oneDNN")
def test_products_by_onednn_are_as_exact_as_fp32_and_only_where_asked_for():
    [(error, calls)] = spawn(1, _try_onednn)

    assert error < 1e-6
    # The linear layer makes three products, and the accumulated one is made in two chunks.
    assert calls == 5


def assert_collectives_match_gloo(backend, group):
    world_size = dist.get_world_size(group)
    contribution = torch.arange(world_size * 6.0).view(-1, 3) * 10**backend.rank
    expected_shard = torch.empty(2, 3)
    expected_gathered = torch.empty_like(contribution)
    dist.reduce_scatter_tensor(expected_shard, contribution, group=group)
    dist.all_gather_into_tensor(expected_gathered, expected_shard, group=group)

    def check(shard, gathered):
        backend.own_collectives.reduce_scatter(shard, contribution, dist.ReduceOp.SUM, group, async_op=True).wait()
        assert torch.equal(shard, expected_shard)
        backend.own_collectives.all_gather(gathered, shard, group).wait()
        assert torch.equal(gathered, expected_gathered)

    check(shard=torch.empty(2, 3), gathered=torch.empty_like(contribution))
    # The engines also work in place, where the shard is a view of the full tensor.
    own_view = contribution.chunk(world_size)[dist.get_rank(group)]
    check(shard=own_view, gathered=contribution)


def _compare_collectives(rank_info):
    with load_backend("cpu") as backend:
        backend.start(rank_info)
        subgroup, _all_subgroups = dist.new_subgroups_by_enumeration([[0, 2, 3], [1]])
        assert_collectives_match_gloo(backend, group=None)
        assert_collectives_match_gloo(backend, group=subgroup)
    return True


def test_the_cpus_collectives_give_what_gloo_gives():
    assert all(spawn(4, _compare_collectives))
