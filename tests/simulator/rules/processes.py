"""The simulator's rules for forks and for collectives."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.simulator.rules import DEVICE, device_module, device_ones

COLLECTIVE_LIBRARY = {"cuda": "nccl", "npu": "hccl"}[DEVICE]
#: A program that forks before it has touched the device, after it has asked for it, and after it has used it.
FORKS = f"""
import os, torch

def try_in_a_fork():
    if os.fork() == 0:
        try:
            print(torch.ones(1, device="{DEVICE}").item(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

try_in_a_fork()
torch.{DEVICE}.is_available()
try_in_a_fork()
torch.ones(1, device="{DEVICE}")
try_in_a_fork()
"""


def test_a_fork_loses_the_device_once_its_parent_has_asked_for_it_or_used_it():
    result = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, check=True)
    before, after_asking, after_using = result.stdout.splitlines()
    refusal = f"Cannot re-initialize {DEVICE.upper()} in forked subprocess"
    assert before == "1.0"
    assert after_asking.startswith(refusal)
    assert after_using.startswith(refusal)


@pytest.fixture
def group():
    """Start a default process group that has only this process in it."""
    dist.init_process_group(COLLECTIVE_LIBRARY, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_collective_refuses_a_host_tensor(group):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))


def test_a_gloo_group_beside_it_takes_host_tensors(group):
    gathered = [torch.zeros(2)]
    dist.all_gather(gathered, torch.ones(2), group=dist.new_group(backend="gloo"))
    assert gathered[0].tolist() == [1, 1]


def test_a_collective_refuses_a_tensor_that_is_not_contiguous(group):
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.all_reduce(device_ones(2, 3).t())


def test_a_collective_refuses_a_tensor_on_another_ranks_device(group):
    with pytest.raises(RuntimeError, match="this thread's device"):
        dist.all_reduce(torch.ones(2, device=f"{DEVICE}:1"))


def test_a_collective_refuses_freed_storage(group):
    tensor = device_ones(2)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        dist.all_reduce(tensor)


def swap_and_reduce(rank, rendezvous):
    """As one of two ranks, swap a tensor with the other rank, and then sum the two tensors."""
    device_module.set_device(rank)
    dist.init_process_group(COLLECTIVE_LIBRARY, init_method=rendezvous, rank=rank, world_size=2)

    peer = 1 - rank
    own = device_ones(2) * (rank + 1)
    received = torch.empty_like(own)
    transfers = [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, received, peer)]
    [work] = dist.batch_isend_irecv(transfers)
    work.wait()
    assert received.tolist() == [peer + 1, peer + 1]

    dist.all_reduce(own)
    assert own.tolist() == [3, 3]
    dist.destroy_process_group()


def test_two_ranks_reduce_and_a_batch_of_transfers_is_one_work(tmp_path):
    rendezvous = (tmp_path / "store").as_uri()
    torch.multiprocessing.spawn(swap_and_reduce, args=(rendezvous,), nprocs=2)
