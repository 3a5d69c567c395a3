"""The Ascend emulator refuses what the platform would. gloo and the CPU alone would accept every case here."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.nn.functional import scaled_dot_product_attention
from xbackend.backends.ascend.emulator import operators
from xbackend.backends.ascend.emulator.library import AscendEmulator, emulated_npu_driver
from xbackend.backends.ascend.emulator.rules import AscendRuleError
from xbackend.backends.ascend.runtime import AscendBackend

import xbackend
from tests.backends.helpers import load_backend
from tests.harness import run_trace, spawn
from tests.jobs import layout
from tests.reference import samples_for

#: (batch, heads, sequence, head size)
STATES = torch.ones(1, 2, 4, 8)
#: A causal mask in torch's form, which is true where a key is seen.
VISIBLE = torch.ones(4, 4, dtype=torch.bool).tril()
#: The compressed causal mask in torch_npu's form, which is true where a key is hidden.
FUTURE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"


class _Float64InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.double().float().expand(1)


def use_float64_in_backward():
    _Float64InBackward.apply(torch.ones(1, requires_grad=True)).backward()


def step_fused_adam():
    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    torch.optim.Adam([weight], fused=True).step()


def multiply_in_float8():
    matrix = STATES[0, 0].to(torch.float8_e4m3fn)
    torch._scaled_mm(matrix, matrix, STATES, STATES)


def torch_attention(states=STATES, **options):
    return scaled_dot_product_attention(states, states, states, **options)


def npu_attention(query=STATES, key=None, heads=None, layout="BNSD", **options):
    if key is None:
        key = query
    return operators.npu_fusion_attention(query, key, key, heads or query.shape[1], layout, **options)[0]


def joined_npu_attention(ends, tokens=4, **options):
    both_ends = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    return npu_attention(torch.ones(tokens, 1, 1), layout="TND", **both_ends | options)


def npu_rotary(states=STATES, table=None, **options):
    if table is None:
        table = states[:1, :1]
    return operators.npu_rotary_mul(states, table, table, **options)


def join_group_with_short_timeout():
    emulated_npu_driver(AscendEmulator()).init_process_group("hccl", timeout=timedelta(seconds=30))


#: Each case is a part of the refusal's text, and a call that breaks that rule.
REFUSED_CALLS = [
    ("float64", lambda: STATES.double()),
    ("float64", lambda: torch.linalg.vector_norm(STATES, dtype=torch.float64)),
    ("float64", use_float64_in_backward),
    ("complex64", lambda: torch.polar(STATES, STATES)),
    ("falls back to the host", step_fused_adam),
    ("Ascend 950", multiply_in_float8),
    ("a float mask", lambda: torch_attention(attn_mask=VISIBLE.float())),
    ("not both", lambda: torch_attention(attn_mask=VISIBLE, is_causal=True)),
    ("not 4-D", lambda: torch_attention(STATES[0])),
    ("more than 512", lambda: torch_attention(torch.ones(1, 1, 1, 516))),
    ("4 does not divide", lambda: torch_attention(STATES[..., :6])),
    ("one of fp16, bf16 and fp32", lambda: npu_attention(key=STATES.half())),
    ("no empty tensor", lambda: operators.npu_swiglu(STATES[:0])),
    ("only the layouts BNSD and TND", lambda: npu_attention(layout="BSH")),
    ("a dimension for each letter", lambda: npu_attention(layout="TND")),
    ("only TND takes the ends", lambda: npu_attention(actual_seq_qlen=[4])),
    ("as lists on the host", lambda: joined_npu_attention(None)),
    ("as lists on the host", lambda: joined_npu_attention(torch.tensor([1, 4]))),
    ("cumulative", lambda: joined_npu_attention([1, 3])),
    ("no leading zero", lambda: joined_npu_attention([0, 1, 4])),
    ("up to 1024 sequences", lambda: joined_npu_attention(list(range(1, 1026)), tokens=1025)),
    ("tokens in all", lambda: joined_npu_attention([1, 2**20 + 1], tokens=2**20 + 1)),
    ("equally many", lambda: joined_npu_attention([1, 4], actual_seq_kvlen=[4])),
    ("only the compressed mask", lambda: joined_npu_attention([4], atten_mask=~VISIBLE)),
    ("up to 256 heads", lambda: npu_attention(torch.ones(1, 257, 1, 4))),
    ("up to 256 heads", lambda: npu_attention(heads=1)),
    ("768 features", lambda: npu_attention(torch.ones(1, 1, 1, 769))),
    ("keep_prob", lambda: npu_attention(keep_prob=0)),
    ("sparse_mode is ignored", lambda: npu_attention(sparse_mode=2)),
    ("bool or uint8", lambda: npu_attention(atten_mask=VISIBLE.float())),
    ("modes 0 to 4", lambda: npu_attention(atten_mask=FUTURE, sparse_mode=5)),
    ("True above its diagonal", lambda: npu_attention(atten_mask=~FUTURE, sparse_mode=2)),
    ("2048 x 2048", lambda: npu_attention(atten_mask=~VISIBLE, sparse_mode=3)),
    ("not broadcast", lambda: npu_attention(atten_mask=~VISIBLE[None, None, -1:])),
    ("disagrees", lambda: npu_attention(atten_mask=~VISIBLE, pre_tockens=1, next_tockens=0)),
    ("sees no key", lambda: npu_attention(atten_mask=VISIBLE)),
    ("2 to 8 dimensions", lambda: operators.npu_rms_norm(torch.ones(8), torch.ones(8))),
    ("last dimension", lambda: operators.npu_rms_norm(STATES, STATES[0, 0])),
    ("contiguous tensor of even width", lambda: operators.npu_swiglu(STATES.mT)),
    ("contiguous tensor of even width", lambda: operators.npu_swiglu(torch.ones(2, 3))),
    ("only the mode half", lambda: npu_rotary(rotary_mode="interleave")),
    ("even head size below 896", lambda: npu_rotary(torch.ones(1, 1, 1, 896))),
    ("fewer than 1000", lambda: npu_rotary(torch.ones(1000, 1, 1, 2))),
    ("11SD", lambda: npu_rotary(table=STATES[0, 0])),
    ("compiled on the fly", lambda: AscendEmulator().set_compile_mode(jit_compile=True)),
    ("before HCCL logs", join_group_with_short_timeout),
]


@pytest.mark.parametrize(("rule", "call"), REFUSED_CALLS, ids=[rule for rule, _ in REFUSED_CALLS])
def test_a_call_that_breaks_a_rule_is_refused_during_an_update(rule, call):
    with pytest.raises(AscendRuleError, match=rule), load_backend("ascend").computing():
        call()


def test_the_host_may_use_float64_between_updates():
    with load_backend("ascend").computing():
        torch_attention(attn_mask=VISIBLE)

    assert STATES.double().sum() == 64


def test_a_misspelt_switch_is_refused():
    emulator = AscendEmulator()
    for switches in (emulator.matmul, emulator.config):
        with pytest.raises(AttributeError):
            switches.allow_tf32 = True


def ones(dtype, shape=(2,)):
    return torch.ones(shape, dtype=dtype)


def other_rank():
    return 1 - dist.get_rank()


def functional_all_reduce(tensor):
    return functional_collectives.all_reduce(tensor, "sum", dist.group.WORLD)


def gather_on_first_rank(tensor):
    gathered = [tensor, tensor] if dist.get_rank() == 0 else None
    dist.gather(tensor, gathered, dst=0)


#: Each case is a part of the refusal's text, and a collective over two ranks that breaks that rule.
REFUSED_COLLECTIVES = [
    ("allreduce takes no torch.float64", lambda: dist.all_reduce(ones(torch.float64))),
    ("allreduce takes no torch.float64", lambda: functional_all_reduce(ones(torch.float64))),
    ("takes no torch.uint8", lambda: dist.reduce_scatter_tensor(ones(torch.uint8, (1,)), ones(torch.uint8))),
    ("takes no torch.float8", lambda: dist.broadcast(ones(torch.float8_e4m3fn), 0)),
    ("only contiguous", lambda: dist.all_reduce(torch.ones(2, 2).t())),
    ("only contiguous", lambda: dist.send(torch.ones(4)[::2], other_rank())),
    ("bitwise", lambda: dist.all_reduce(ones(torch.int32), dist.ReduceOp.BOR)),
    ("no product", lambda: dist.all_reduce(ones(torch.bfloat16), dist.ReduceOp.PRODUCT)),
    ("fp16 overflows", lambda: dist.all_reduce(ones(torch.float16), dist.ReduceOp.AVG)),
    ("without dimensions", lambda: dist.all_to_all_single(torch.ones(()), torch.ones(()))),
    ("whole result", lambda: gather_on_first_rank(STATES)),
    ("no recv_any_source", lambda: dist.recv(torch.ones(2))),
    ("no allgather_coalesced", lambda: dist.all_gather_coalesced([[STATES], [STATES]], [STATES])),
    ("no monitored_barrier", lambda: dist.monitored_barrier()),
]


def _try_collectives(rank_info):
    """Try each refused collective, and then return the results of two that HCCL allows."""
    with load_backend("ascend") as backend:
        backend.start(rank_info)
        for rule, call in REFUSED_COLLECTIVES:
            with pytest.raises(RuntimeError) as refusal:
                call()
            assert rule in str(refusal.value)

        # HCCL moves float64, though it cannot reduce it.
        gathered = ones(torch.float64)
        dist.all_gather_into_tensor(gathered, torch.tensor([backend.rank], dtype=torch.float64))

        received = torch.zeros(2)
        with backend.computing():
            send = dist.P2POp(dist.isend, torch.ones(2), other_rank())
            receive = dist.P2POp(dist.irecv, received, other_rank())
            (only_work,) = dist.batch_isend_irecv([send, receive])
            only_work.wait()
    return {"gathered": gathered.tolist(), "received": received.tolist()}


def test_collectives_are_held_to_hccls_limits():
    expected = {"gathered": [0, 1], "received": [1, 1]}
    assert spawn(2, _try_collectives) == [expected, expected]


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
        ({ALLOCATOR: "expandable_segments:True", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "dies when both"),
        ({ALLOCATOR: "backend:native"}, "no setting backend"),
        ({ALLOCATOR: "expandable_segments:true"}, "True or False"),
        ({ALLOCATOR: "expandable_segments:True,max_split_size_mb:64"}, "together with expandable_segments"),
        ({ALLOCATOR: "max_split_size_mb:20"}, "at least 21"),
    ],
    ids=str,
)
def test_an_invalid_variable_is_refused(variables, rule):
    os.environ.update(variables)
    with pytest.raises(xbackend.InputError, match=rule):
        AscendEmulator().init()


def claim_every_dtype():
    """In a worker, keep the backend from telling DeepSpeed that an NPU lacks float64."""
    AscendBackend.supports = lambda self, dtype: True


def test_deepspeed_would_take_its_norm_in_float64_if_it_were_not_told():
    job = layout(dp=2, engine="deepspeed", zero=2, micro=4)
    with pytest.raises(xbackend.RunError, match="float64"):
        run_trace(job, "gpt2", samples_for("gpt2"), platform="ascend", emulate=True, fault=claim_every_dtype)
