"""Each rule of the Ascend stand-in is tripped here. gloo and the CPU would accept all of these."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.nn.functional import scaled_dot_product_attention
from xbackend.backends.ascend.emulator import operators
from xbackend.backends.ascend.emulator.library import stand_in
from xbackend.backends.ascend.emulator.rules import Refused

import xbackend
from tests.backends.test_runtime import load
from tests.harness import run_trace, spawn
from tests.jobs import layout
from tests.reference import samples_for

Q = torch.ones(1, 2, 4, 8)
SEEN = torch.ones(4, 4, dtype=torch.bool).tril()
FUTURE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


class _DoubleInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sum())
    backward = staticmethod(lambda ctx, gradient: gradient.double().float().expand(1))


def fused_adam():
    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    torch.optim.Adam([weight], fused=True).step()


def attend(q=Q, k=None, heads=None, layout="BNSD", **options):
    k = q if k is None else k
    return operators.npu_fusion_attention(q, k, k, heads or q.shape[1], layout, **options)[0]


def rotate(x=Q, table=None, **options):
    table = x[:1, :1] if table is None else table
    return operators.npu_rotary_mul(x, table, table, **options)


IN_A_STEP = [
    ("float64", lambda: Q.double()),
    ("float64", lambda: torch.linalg.vector_norm(Q, dtype=torch.float64)),
    ("float64", lambda: _DoubleInBackward.apply(torch.ones(1, requires_grad=True)).backward()),
    ("complex64", lambda: torch.polar(Q, Q)),
    ("falls back to the host", fused_adam),
    ("Ascend 950", lambda: torch._scaled_mm(*[Q[0, 0].to(torch.float8_e4m3fn)] * 2, Q, Q)),
    ("a float mask", lambda: scaled_dot_product_attention(Q, Q, Q, SEEN.float())),
    ("not both", lambda: scaled_dot_product_attention(Q, Q, Q, attn_mask=SEEN, is_causal=True)),
    ("not 4-D", lambda: scaled_dot_product_attention(*[Q[0]] * 3)),
    ("more than 512", lambda: scaled_dot_product_attention(*[torch.ones(1, 1, 1, 516)] * 3)),
    ("4 does not divide", lambda: scaled_dot_product_attention(*[Q[..., :6]] * 3)),
    ("one of fp16, bf16 and fp32", lambda: attend(k=Q.half())),
    ("no empty tensor", lambda: operators.npu_swiglu(Q[:0])),
    ("only the layout BNSD", lambda: attend(layout="BSH")),
    ("up to 256 heads", lambda: attend(torch.ones(1, 257, 1, 4))),
    ("up to 256 heads", lambda: attend(heads=1)),
    ("768 features", lambda: attend(torch.ones(1, 1, 1, 769))),
    ("keep_prob", lambda: attend(keep_prob=0)),
    ("sparse_mode is ignored", lambda: attend(sparse_mode=2)),
    ("bool or uint8", lambda: attend(atten_mask=SEEN.float())),
    ("modes 0 to 4", lambda: attend(atten_mask=FUTURE, sparse_mode=5)),
    ("True above its diagonal", lambda: attend(atten_mask=~FUTURE, sparse_mode=2)),
    ("2048 x 2048", lambda: attend(atten_mask=~SEEN, sparse_mode=3)),
    ("not broadcast", lambda: attend(atten_mask=~SEEN[None, None, -1:])),
    ("disagrees", lambda: attend(atten_mask=~SEEN, pre_tockens=1, next_tockens=0)),
    ("sees no key", lambda: attend(atten_mask=SEEN)),
    ("2 to 8 dimensions", lambda: operators.npu_rms_norm(torch.ones(8), torch.ones(8))),
    ("last dimension", lambda: operators.npu_rms_norm(Q, Q[0, 0])),
    ("contiguous tensor of even width", lambda: operators.npu_swiglu(Q.mT)),
    ("contiguous tensor of even width", lambda: operators.npu_swiglu(torch.ones(2, 3))),
    ("only the mode half", lambda: rotate(rotary_mode="interleave")),
    ("even head size below 896", lambda: rotate(torch.ones(1, 1, 1, 896))),
    ("fewer than 1000", lambda: rotate(torch.ones(1000, 1, 1, 2))),
    ("11SD", lambda: rotate(table=Q[0, 0])),
    ("compiled on the fly", lambda: stand_in()[0].npu.set_compile_mode(jit_compile=True)),
    ("before HCCL logs", lambda: stand_in()[1].init_process_group("hccl", timeout=timedelta(seconds=30))),
]


@pytest.mark.parametrize(("rule", "action"), IN_A_STEP, ids=[rule for rule, _ in IN_A_STEP])
def test_a_step_is_refused(rule, action):
    with pytest.raises(Refused, match=rule), load("ascend").computing():
        action()


def test_the_host_may_use_float64_between_steps_and_a_switch_must_be_spelt_right():
    backend = load("ascend")
    with backend.computing():
        scaled_dot_product_attention(Q, Q, Q, SEEN)
    assert Q.double().sum() == 64
    for switches in (backend._api.matmul, backend._api.config):
        with pytest.raises(AttributeError):
            switches.allow_tf32 = True


def of(dtype, *shape):
    return torch.ones(shape or (2,), dtype=dtype)


COLLECTIVES = [
    ("allreduce takes no torch.float64", lambda: dist.all_reduce(of(torch.float64))),
    (
        "allreduce takes no torch.float64",
        lambda: functional_collectives.all_reduce(of(torch.float64), "sum", dist.group.WORLD),
    ),
    ("takes no torch.uint8", lambda: dist.reduce_scatter_tensor(of(torch.uint8, 1), of(torch.uint8))),
    ("takes no torch.float8", lambda: dist.broadcast(of(torch.float8_e4m3fn), 0)),
    ("only contiguous", lambda: dist.all_reduce(of(torch.float32, 2, 2).t())),
    ("only contiguous", lambda: dist.send(of(torch.float32, 4)[::2], 1 - dist.get_rank())),
    ("bitwise", lambda: dist.all_reduce(of(torch.int32), dist.ReduceOp.BOR)),
    ("no product", lambda: dist.all_reduce(of(torch.bfloat16), dist.ReduceOp.PRODUCT)),
    ("fp16 overflows", lambda: dist.all_reduce(of(torch.float16), dist.ReduceOp.AVG)),
    ("without dimensions", lambda: dist.all_to_all_single(torch.ones(()), torch.ones(()))),
    ("whole result", lambda: dist.gather(Q, [Q, Q] if dist.get_rank() == 0 else None, 0)),
    ("no recv_any_source", lambda: dist.recv(of(torch.float32))),
    ("no allgather_coalesced", lambda: dist.all_gather_coalesced([[Q], [Q]], [Q])),
    ("no monitored_barrier", lambda: dist.monitored_barrier()),
]


def _collectives(rank_info):
    refusals = []
    with load("ascend") as backend:
        backend.start(rank_info)
        for _, action in COLLECTIVES:
            with pytest.raises(RuntimeError) as refusal:
                action()
            refusals.append(str(refusal.value))
        dist.all_gather_into_tensor(gathered := of(torch.float64), torch.tensor([backend.rank], dtype=torch.float64))
        with backend.computing():
            peer, received = 1 - backend.rank, torch.zeros(2)
            (work,) = dist.batch_isend_irecv(
                [dist.P2POp(dist.isend, Q[0, 0, 0, :2], peer), dist.P2POp(dist.irecv, received, peer)]
            )
            work.wait()
    return refusals, gathered.tolist(), received.tolist()


def test_collectives_are_held_to_hccls_limits():
    for refusals, gathered, received in spawn(2, _collectives):
        assert [rule for (rule, _), refusal in zip(COLLECTIVES, refusals, strict=True) if rule not in refusal] == []
        assert (gathered, received) == ([0, 1], [1, 1])


NPU = "PYTORCH_NPU_ALLOC_CONF"


@pytest.mark.parametrize(
    ("variables", "rule"),
    [
        ({"HCCL_RDMA_TC": "162"}, "multiples of 4"),
        ({"HCCL_CONNECT_TIMEOUT": "60"}, "120 to 7200"),
        ({"HCCL_DETERMINISTIC": "1"}, "true, false or strict"),
        ({"HCCL_ALGO": "Ring"}, "by levels"),
        ({"TASK_QUEUE_ENABLE": "3"}, "0 to 2"),
        ({"HCCL_EXEC_TIMEOUT": "600", "HCCL_EVENT_TIMEOUT": "600"}, "must be above HCCL_EXEC_TIMEOUT"),
        ({"HCCL_EXEC_TIMEOUT": "1800", "HCCL_OP_EXPANSION_MODE": "AIV"}, "at most 1091"),
        ({"TORCH_TRANSFER_TO_NPU": "1"}, "the whole process"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "ascending"),
        ({NPU: "expandable_segments:True", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "dies when both"),
        ({NPU: "backend:native"}, "no setting backend"),
        ({NPU: "expandable_segments:true"}, "True or False"),
        ({NPU: "expandable_segments:True,max_split_size_mb:64"}, "together with expandable_segments"),
        ({NPU: "max_split_size_mb:20"}, "at least 21"),
    ],
    ids=str,
)
def test_an_invalid_variable_is_refused(variables, rule):
    os.environ.update(variables)
    with pytest.raises(xbackend.InputError, match=rule):
        stand_in()[0].npu.init()


def deepspeed_is_not_steered():
    from xbackend.backends.ascend.runtime import AscendBackend

    AscendBackend.supports = lambda self, dtype: True


def test_deepspeed_would_take_its_norm_in_float64():
    job = layout(dp=2, engine="deepspeed", zero=2, micro=4)
    with pytest.raises(xbackend.RunError, match="float64"):
        run_trace(job, "gpt2", samples_for("gpt2"), None, "ascend", True, fault=deepspeed_is_not_steered)
