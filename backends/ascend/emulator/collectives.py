"""Makes collectives that run on gloo fail wherever HCCL, Ascend's collective library, would refuse them.

The Ascend emulator installs these checks before it creates its process group. They sit in torch's dispatcher, so they
see the collectives of every library.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from xbackend.libraries.older_torch import IS_OLDER_TORCH
from xbackend.libraries.torch_compat import BACKEND_SELECT, DispatchKeySet, arguments_by_name, tree_leaves

from .rules import require

_REDUCIBLE_DTYPES = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_ALL_REDUCIBLE_DTYPES = _REDUCIBLE_DTYPES | {torch.bool, torch.uint8}
_MOVABLE_DTYPES = _ALL_REDUCIBLE_DTYPES | {torch.uint16, torch.uint32, torch.uint64, torch.float64}

#: Maps each c10d operator that HCCL implements to the dtypes that it accepts.
_OPERATOR_DTYPES = {
    "allreduce_": _ALL_REDUCIBLE_DTYPES,
    "allreduce_coalesced_": _ALL_REDUCIBLE_DTYPES,
    "reduce_": _REDUCIBLE_DTYPES,
    "reduce_scatter_": _REDUCIBLE_DTYPES,
    "_reduce_scatter_base_": _REDUCIBLE_DTYPES,
    "reduce_scatter_tensor_coalesced_": _REDUCIBLE_DTYPES,
    "allgather_": _MOVABLE_DTYPES,
    "_allgather_base_": _MOVABLE_DTYPES,
    "allgather_into_tensor_coalesced_": _MOVABLE_DTYPES,
    "broadcast_": _MOVABLE_DTYPES,
    "scatter_": _MOVABLE_DTYPES,
    "gather_": _MOVABLE_DTYPES,
    "alltoall_": _MOVABLE_DTYPES,
    "alltoall_base_": _MOVABLE_DTYPES,
    "send": _MOVABLE_DTYPES,
    "recv_": _MOVABLE_DTYPES,
}
_MISSING_OPERATORS = ("recv_any_source_", "allgather_coalesced_", "monitored_barrier_")
#: The methods of a process group that reduce.
_REDUCING_METHODS = ("allreduce", "allreduce_coalesced", "reduce", "reduce_scatter", "_reduce_scatter_base")


def install_hccl_checks() -> torch.library.Library:
    """Register checks that make a collective raise if HCCL would refuse it.

    The caller must keep the returned library, because torch removes the checks when that object is garbage-collected.
    """
    library = torch.library.Library("c10d", "IMPL")
    for name in (*_OPERATOR_DTYPES, *_MISSING_OPERATORS):
        kernel = functools.partial(_check_and_dispatch, name)
        library.impl(name, kernel, BACKEND_SELECT.name, with_keyset=True)
    if IS_OLDER_TORCH:
        _check_reductions_in_python()
    return library


def _check_and_dispatch(name: str, keys: DispatchKeySet, *args: object, **kwargs: object) -> object:
    """Check a call to the c10d operator `name`, and then hand it on to gloo."""
    require(name not in _MISSING_OPERATORS, f"HCCL has no {name.strip('_')}")
    tensors = _tensors_in(args)
    for tensor in tensors:
        _check_tensor(name, tensor)

    operator = getattr(torch.ops.c10d, name).default
    reduce_op = arguments_by_name(operator, args, kwargs).get("reduce_op")
    if reduce_op is not None and hasattr(reduce_op, "op"):
        reduction = dist.ReduceOp.RedOpType(reduce_op.op())
        _check_reduction(reduction.name, tensors[0].dtype)
    return operator.redispatch(keys.remove(BACKEND_SELECT), *args, **kwargs)


def _tensors_in(arguments: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _check_tensor(name: str, tensor: Tensor) -> None:
    """Raise if HCCL would refuse the tensor in the c10d operator `name`."""
    collective = name.strip("_")
    require(tensor.dtype in _OPERATOR_DTYPES[name], f"HCCL's {collective} takes no {tensor.dtype}")
    require(tensor.is_contiguous(), f"HCCL's {collective} takes only contiguous tensors")
    if name == "alltoall_base_":
        require(tensor.ndim > 0, "HCCL's all-to-all takes no tensor without dimensions")
    if name == "gather_":
        # Tensors of bytes are pickled objects, such as a checkpoint's plans, which are small.
        require(tensor.dtype == torch.uint8, "HCCL's gather makes every rank allocate the whole result")


def _check_reduction(reduction: str, dtype: torch.dtype) -> None:
    """Raise if HCCL lacks the reduction for this type, or would compute it badly."""
    require(reduction not in ("BAND", "BOR", "BXOR"), f"HCCL has no bitwise reduction, such as {reduction}")
    if reduction == "PRODUCT":
        require(dtype not in (torch.int16, torch.bfloat16), f"HCCL has no product of {dtype}")
    if reduction == "AVG":
        require(dtype != torch.float16, "an average is summed before it is divided, so fp16 overflows")


@functools.cache
def _check_reductions_in_python() -> None:
    """Patch the reducing methods of `ProcessGroup`, once and permanently, to check their reduction.

    This is for torch 2.9, in which the kind of reduction cannot be read in the dispatcher.
    """
    for name in _REDUCING_METHODS:
        stock_method = getattr(dist.ProcessGroup, name)
        setattr(dist.ProcessGroup, name, functools.partialmethod(_check_and_call, stock_method))


def _check_and_call(
    group: dist.ProcessGroup, stock_method: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """Check the reduction in the options of a `ProcessGroup` method's call, and then call the original method."""
    dtype = _tensors_in((args, kwargs))[0].dtype
    for leaf in tree_leaves((args, kwargs)):
        if hasattr(leaf, "reduceOp"):
            _check_reduction(leaf.reduceOp.op.name, dtype)
    return stock_method(group, *args, **kwargs)


class _JoinedWork:
    """A single handle that waits for several transfers."""

    def __init__(self, works: Sequence[dist.Work]) -> None:
        self._works = works

    def wait(self) -> bool:
        return all(work.wait() for work in self._works)


@contextlib.contextmanager
def emulate_batch_isend_irecv() -> Iterator[None]:
    """Make `batch_isend_irecv` return a single handle, as torch_npu's does. gloo returns one per transfer."""
    stock_function = dist.batch_isend_irecv

    def batch_isend_irecv(transfers: list[dist.P2POp]) -> list[_JoinedWork]:
        return [_JoinedWork(stock_function(transfers))]

    with mock.patch.object(dist, "batch_isend_irecv", batch_isend_irecv):
        yield
