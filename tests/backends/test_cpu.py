"""The CPU's own kernels against transformers', and its own collectives against gloo's."""

import pytest
import torch
import torch.distributed as dist
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb
from xbackend.backends.cpu.kernels import KERNELS
from xbackend.backends.cpu.products import through_onednn

from tests.harness import spawn
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def _stock_norm(x, weight):
    return torch.func.functional_call(LlamaRMSNorm(16, eps=0.1), {"weight": weight}, x)


_COS, _SIN = torch.randn(2, 1, 5, 16, generator=torch.Generator().manual_seed(1))
_HEADS = (2, 3, 5, 16)
CASES = {
    "rms_norm": (lambda x, weight: KERNELS.rms_norm(x, weight, 0.1), _stock_norm, [_HEADS, (16,)]),
    "swiglu": (KERNELS.swiglu, lambda gate, up: torch.nn.functional.silu(gate) * up, [_HEADS, _HEADS]),
    "rotary": (
        lambda x: KERNELS.rotary(x, _COS[None].to(x.dtype), _SIN[None].to(x.dtype)),
        lambda x: apply_rotary_pos_emb(x, x, _COS, _SIN)[0],
        [_HEADS],
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_has_the_stock_result_and_gradients(name, dtype, tolerance):
    ours, stock, shapes = CASES[name]
    torch.manual_seed(0)
    gradient = torch.randn(2, 5, 3, 16).to(dtype).transpose(1, 2)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().float().requires_grad_() for x in inputs]
    got, expected = ours(*inputs), stock(*exact)
    pairs = zip(
        torch.autograd.grad(got, inputs, gradient), torch.autograd.grad(expected, exact, gradient.float()), strict=True
    )
    for a, b in ((got, expected), *pairs):
        assert a.dtype == dtype and (a - b).norm() < tolerance * b.norm()


def test_a_kernel_leaves_mixed_types_to_the_stock_module():
    assert KERNELS.rms_norm(torch.ones(2, 4).bfloat16(), torch.ones(4), 1e-6) is None


def _products(dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 200, 96), (300, 96), (600,), (2100, 600), (64, 2100), (64, 1200)]
    x, weight, bias, total, left, right = (torch.randn(s, generator=generator).to(dtype) for s in shapes)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    result = torch.nn.functional.linear(x, weight, bias[::2])
    return [
        result.detach(),
        *torch.autograd.grad(result.square().sum(), inputs),
        total.addmm_(left.t(), right[:, ::2], alpha=0.5),
        torch.addmm(total, left.t(), right[:, :600], beta=2),
    ]


def _onednn(_):
    with torch.profiler.profile() as profile:
        with through_onednn():
            made, exact = _products(torch.float32), _products(torch.float64)
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                torch.ones(256, 256) @ torch.ones(255, 256)
        _products(torch.float32)
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(made, exact, strict=True)]
    return errors, sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
def test_products_by_onednn_are_as_exact_as_fp32_and_only_where_asked_for():
    ((errors, calls),) = spawn(1, _onednn)
    # A layer's three, and a sum in two pieces.
    assert max(errors) < 1e-6 and calls == 5


def _collectives(rank_info):
    with backend_spec("cpu").load(Intents()) as backend:
        backend.start(rank_info)
        all_gather, reduce_scatter = backend.own_collectives
        for group in (None, dist.new_subgroups_by_enumeration([[0, 2, 3], [1]])[0]):
            ranks, rank = dist.get_world_size(group), dist.get_rank(group)
            given = torch.arange(ranks * 6.0).view(-1, 3) * 10**backend.rank
            summed, gathered = torch.empty(2, 3), torch.empty_like(given)
            dist.reduce_scatter_tensor(summed, given, group=group)
            dist.all_gather_into_tensor(gathered, summed, group=group)
            # Apart from the whole tensor, and then as a part of it.
            for own in (torch.empty(2, 3), given.chunk(ranks)[rank]):
                reduce_scatter(own, given, dist.ReduceOp.SUM, group, async_op=True).wait()
                assert torch.equal(own, summed)
                whole = given if own._base is given else torch.empty_like(given)
                all_gather(whole, own, group).wait()
                assert torch.equal(whole, gathered)
    return True


def test_its_collectives_give_what_gloo_gives():
    assert all(spawn(4, _collectives))
