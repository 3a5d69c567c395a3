"""Simulated NCCL and HCCL: process groups that take only device tensors, which gloo carries.

Such a group has a gloo backend under the device's type and none under "cpu", so torch itself refuses host tensors.
Each collective on device tensors becomes the same collective on their host aliases.
"""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map, tree_map_only

from simulated_device import native

_HOST = torch.device("cpu")
_library = torch.library.Library("c10d", "IMPL")


def install(device_type, dispatch_key):
    """Register, under the device's dispatch key, a kernel for each of torch's collectives."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has kernels for these already, and warns of replacing them.
        for name in names:
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            if "ProcessGroup" in str(operator._schema):
                kernel = functools.partial(_run_on_host, device_type, operator)
                _library.impl(operator, kernel, dispatch_key)

    dist.batch_isend_irecv = _batch_isend_irecv


def _run_on_host(device_type, operator, *arguments):
    """Run a collective over gloo, on host tensors that share their memory with the given device tensors."""
    device = torch.device(device_type, native.library.get_device())
    device_tensors_by_alias = {}

    def to_host(value):
        if isinstance(value, torch.Tensor):
            _check_tensor(operator, value, device)
            alias = torch.ops.simulator.host_alias(value)
            device_tensors_by_alias[id(alias)] = value
            return alias
        if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
            group = dist.ProcessGroup.unbox(value)
            return _make_host_group(group, device).boxed()
        return value

    host_arguments = tree_map(to_host, arguments)
    cpu_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    results = operator.redispatch(cpu_keys, *host_arguments)
    return tree_map_only(torch.Tensor, lambda alias: device_tensors_by_alias[id(alias)], results)


def _check_tensor(operator, tensor, device):
    """Raise a RuntimeError for a tensor that a real collective library would refuse or crash on."""
    if operator is torch.ops.c10d.barrier.default:
        return  # A barrier's tensor only tells the device's type.
    if tensor.device != device:
        raise RuntimeError(f"{operator}: this thread's device is {device}, but a tensor is on {tensor.device}")
    if not tensor.is_contiguous():
        raise RuntimeError(f"{operator}: Tensors must be contiguous")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(f"{operator}: illegal memory access, since a tensor's storage was freed")


def _make_host_group(group, device):
    """Return a group for host tensors that has the same ranks and the same connections as `group`."""
    host_group = dist.ProcessGroup(group.rank(), group.size())
    host_group._register_backend(_HOST, dist.ProcessGroup.BackendType.GLOO, group._get_backend(device))
    return host_group


class _JoinedWork:
    """Several pending transfers, which are waited for as one."""

    def __init__(self, works):
        self._works = works

    def wait(self):
        return all(work.wait() for work in self._works)


def _batch_isend_irecv(transfers):
    """Start the transfers. Device tensors get one work for the batch, as from NCCL and HCCL, where gloo gives many."""
    works = distributed_c10d.batch_isend_irecv(transfers)
    if transfers[0].tensor.is_cpu:
        return works
    return [_JoinedWork(works)]
