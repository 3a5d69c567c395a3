"""HCCL's limits, put before gloo. They sit in torch's dispatcher, which every library's collectives go through."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from xbackend.libraries.older_torch import IS_OLDER

from .rules import require

_REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_MOVED = _REDUCED | {torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.float64}
#: Each of c10d's operators, with the types that it takes.
_DTYPES = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), _REDUCED | {torch.bool, torch.uint8}),
    **dict.fromkeys(("reduce_", "reduce_scatter_", "_reduce_scatter_base_"), _REDUCED),
    "reduce_scatter_tensor_coalesced_": _REDUCED,
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"), _MOVED),
    **dict.fromkeys(("broadcast_", "scatter_", "gather_", "alltoall_", "alltoall_base_", "send", "recv_"), _MOVED),
}
_LACKING = ("recv_any_source_", "allgather_coalesced_", "monitored_barrier_")
#: A process group's methods that reduce.
_REDUCING = ("allreduce", "allreduce_coalesced", "reduce", "reduce_scatter", "_reduce_scatter_base")
_KEY = torch._C.DispatchKey.BackendSelect


def hold_to_hccl() -> torch.library.Library:
    """For as long as the result is kept."""
    library = torch.library.Library("c10d", "IMPL")
    for name in (*_DTYPES, *_LACKING):
        library.impl(name, functools.partial(_checked, name), _KEY.name, with_keyset=True)
    if IS_OLDER:
        _check_reductions_in_python()
    return library


@functools.cache
def _check_reductions_in_python() -> None:
    """In torch 2.9, a reduction has no name by the time it reaches the dispatcher."""

    def checked(group: dist.ProcessGroup, stock: Any, *arguments: Any, **options: Any) -> Any:
        leaves = tree_leaves((arguments, options))
        dtype = next(x.dtype for x in leaves if isinstance(x, Tensor))
        for reduction in (x.reduceOp for x in leaves if hasattr(x, "reduceOp")):
            _check_reduction(reduction.op.name, dtype)
        return stock(group, *arguments, **options)

    for name in _REDUCING:
        setattr(dist.ProcessGroup, name, functools.partialmethod(checked, getattr(dist.ProcessGroup, name)))


def _checked(name: str, keys: Any, *arguments: Any, **options: Any) -> Any:
    operator, what = getattr(torch.ops.c10d, name).default, name.strip("_")
    require(name not in _LACKING, f"HCCL has no {what}")
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    for tensor in tensors:
        require(tensor.dtype in _DTYPES[name], f"HCCL's {what} takes no {tensor.dtype}")
        require(tensor.is_contiguous(), f"HCCL's {what} takes only contiguous tensors")
        require(tensor.ndim > 0 or name != "alltoall_base_", "HCCL's all-to-all takes no tensor without dimensions")
        # Bytes are objects, such as a checkpoint's plans, which are small.
        require(name != "gather_" or tensor.dtype == torch.uint8, "gather makes every rank allocate the whole result")
    for schema, argument in zip(operator._schema.arguments, arguments, strict=False):
        if schema.name == "reduce_op" and hasattr(argument, "op"):
            _check_reduction(dist.ReduceOp.RedOpType(argument.op()).name, tensors[0].dtype)
    return operator.redispatch(keys.remove(_KEY), *arguments, **options)


def _check_reduction(name: str, dtype: torch.dtype) -> None:
    require(name not in ("BAND", "BOR", "BXOR"), f"HCCL has no bitwise reduction, such as {name}")
    require(name != "PRODUCT" or dtype not in (torch.int16, torch.bfloat16), f"HCCL has no product of {dtype}")
    require(name != "AVG" or dtype != torch.float16, "an average is summed before it is divided, so fp16 overflows")


class _AllOf:
    def __init__(self, works: Sequence[Any]) -> None:
        self._works = works

    def wait(self) -> bool:
        return all(work.wait() for work in self._works)


@contextlib.contextmanager
def one_work_per_batch() -> Iterator[None]:
    """torch_npu replaces `batch_isend_irecv` by one that returns a single work, where gloo has one per transfer."""
    stock = dist.batch_isend_irecv
    with mock.patch.object(dist, "batch_isend_irecv", lambda transfers: [_AllOf(stock(transfers))]):
        yield
