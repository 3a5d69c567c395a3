"""The rules that only the simulated NPU has. tests/backends/test_ascend_emulator.py tests each limit in full."""

import pytest
import torch
import torch.distributed as dist
import torch_npu
from torch.nn import functional

from tests.simulator.rules import device_ones


def test_libraries_take_their_npu_branches():
    from deepspeed.accelerator import get_accelerator
    from transformers.utils import is_torch_npu_available

    assert is_torch_npu_available()
    assert get_accelerator().device_name() == "npu"
    assert not torch.cuda.is_available()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_types_that_the_chip_lacks_are_refused_only_on_it(dtype):
    assert torch.ones(2, dtype=dtype).sum() == 2
    with pytest.raises(RuntimeError, match=str(dtype)):
        device_ones(2).to(dtype)


def test_an_operator_that_falls_back_to_the_host_is_refused():
    weight = device_ones(2, requires_grad=True)
    weight.grad = device_ones(2)
    with pytest.raises(RuntimeError, match="falls back to the host"):
        torch.optim.Adam([weight], fused=True).step()


def test_attention_that_trains_must_stay_fused():
    query = device_ones(1, 2, 4, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="mask"):
        functional.scaled_dot_product_attention(query, query, query, attn_mask=device_ones(4, 4))


def test_torch_npus_operators_refuse_host_tensors():
    assert torch_npu.npu_rms_norm(device_ones(2, 4), device_ones(4))[0].is_npu
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch_npu.npu_rms_norm(torch.ones(2, 4), torch.ones(4))


def test_hccl_refuses_a_type_that_it_cannot_reduce():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="HCCL"):
            dist.all_reduce(device_ones(2, dtype=torch.uint8), dist.ReduceOp.BAND)
    finally:
        dist.destroy_process_group()
