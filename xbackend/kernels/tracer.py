"""Dispatch modes that measure the memory and the work of torch's operators.

`LiveTensors` tracks the current and peak bytes of tensors. `Tracer` also counts FLOPs and memory traffic on meta
tensors, which lets `xb plan` estimate a model's cost without a device.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from xbackend.libraries.torch_compat import (
    INDEX_PUT_IMPL,
    UNSAFE_VIEW,
    Operator,
    TorchDispatchMode,
    is_tensor_wrapper,
    tree_leaves,
    tree_map_only,
)

#: An operator takes and returns tensors, scalars, and nested lists of both.
OperatorValue = Any
_Args = Sequence[OperatorValue]
_Kwargs = dict[str, OperatorValue]

aten = torch.ops.aten
#: These operators read only as much of their input as they return.
_LOOKUPS = (aten.embedding, aten.index, aten.gather, aten.index_select)
#: The second argument of these operators is a list of index tensors.
_INDEXING = (aten.index, aten.index_put, aten.index_put_, INDEX_PUT_IMPL)


@dataclass
class OperatorCost:
    """The computation, memory traffic and model-parallel communication of a sequence of operators."""

    matmul_flops: float = 0
    attention_flops: float = 0
    #: The bytes that matrix products read and write in the device's memory.
    matmul_bytes: float = 0
    #: The bytes that all other operators read and write there.
    non_matmul_bytes: float = 0
    kernel_launches: float = 0
    #: The bytes of attention's inputs and result, which context parallelism exchanges.
    attention_io_bytes: float = 0
    #: The unsharded size of the tensors that tensor parallelism communicates, summed over `ring_passes`.
    tensor_parallel_bytes: float = 0
    #: The number of all-gathers and reduce-scatters. An all-reduce counts as one of each.
    ring_passes: float = 0
    #: The bytes that a rank puts into the all-to-alls of expert parallelism, with its own share, and their number.
    expert_parallel_bytes: float = 0
    expert_all_to_alls: float = 0

    def __add__(self, other: "OperatorCost") -> "OperatorCost":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return OperatorCost(**sums)

    def __mul__(self, factor: float) -> "OperatorCost":
        products = {name: value * factor for name, value in vars(self).items()}
        return OperatorCost(**products)


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of each storage, from the operator that makes it until it is freed.

    Storages that were made outside the mode do not count, unless they are passed to `count`.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = 0
        self.peak_bytes = 0
        self._bytes_by_storage_id: dict[int, int] = {}

    def __torch_dispatch__(
        self, operator: Operator, types: Sequence[type], args: _Args = (), kwargs: _Kwargs | None = None
    ) -> OperatorValue:
        if any(is_tensor_wrapper(tensor_type) for tensor_type in types):
            # A wrapper such as DTensor then handles the call first, and comes back here with plain tensors.
            return NotImplemented

        result = self.call(operator, args, kwargs or {})

        input_storage_ids = {id(tensor.untyped_storage()) for tensor in collect_tensors((args, kwargs))}
        for tensor in collect_tensors(result):
            storage = tensor.untyped_storage()
            is_new = id(storage) not in input_storage_ids
            # A storage that is counted already may have been resized.
            if is_new or id(storage) in self._bytes_by_storage_id:
                self.count(storage)
        return result

    def call(self, operator: Operator, args: _Args, kwargs: _Kwargs) -> OperatorValue:
        """Run one operator. A subclass overrides this to watch or change the call."""
        return operator(*args, **kwargs)

    def count(self, storage: torch.UntypedStorage) -> None:
        """Start counting a storage, or record its new size."""
        storage_id = id(storage)
        if storage_id not in self._bytes_by_storage_id:
            finalizer = weakref.finalize(storage, self._on_free, storage_id)
            finalizer.atexit = False

        self.live_bytes += storage.nbytes() - self._bytes_by_storage_id.get(storage_id, 0)
        self._bytes_by_storage_id[storage_id] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _on_free(self, storage_id: int) -> None:
        self.live_bytes -= self._bytes_by_storage_id.pop(storage_id)


class Tracer(LiveTensors):
    """Runs operators on meta tensors, counts their memory, and adds their work to `cost`.

    Meta tensors have no values, so a top-k choice, such as a mixture-of-experts router's, is drawn uniformly at random.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cost = OperatorCost()
        #: For each call that has been seen, a function that makes its result from its arguments.
        self._result_factories: dict[Hashable, Callable[[_Args], Tensor]] = {}

    def call(self, operator: Operator, args: _Args, kwargs: _Kwargs) -> OperatorValue:
        """Run one operator and add its cost. Views and `empty` allocations cost nothing.

        If the call mixes meta and real tensors, the real ones are moved to the meta device first. `topk` on a meta
        tensor returns real, random indices, so that code which routes by them can go on.
        """
        base_operator = operator.overloadpacket
        if _mixes_meta_and_real_tensors(args, kwargs):
            if base_operator in _INDEXING:
                args = (args[0], _masks_to_positions(args[1]), *args[2:])
            args, kwargs = tree_map_only(Tensor, _to_meta_unless_scalar, (args, kwargs))

        result = self._call_with_cached_shapes(operator, args, kwargs)
        if base_operator is aten.topk and args[0].is_meta:
            top_values, _ = result
            result = (top_values, _random_top_indices(args))

        is_free = operator.is_view or base_operator is UNSAFE_VIEW or "empty" in base_operator.__name__
        if not is_free:
            self._add_cost(operator, args, result)
        return result

    def _call_with_cached_shapes(self, operator: Operator, args: _Args, kwargs: _Kwargs) -> OperatorValue:
        """Run an operator, or make an empty result of the layout that the same call has given before.

        Most meta kernels are slow Python, and a loop over chunks makes the same calls again and again.
        """
        if operator.is_view or kwargs:
            return operator(*args, **kwargs)
        inputs = collect_tensors(args)
        if not inputs or not all(tensor.is_meta for tensor in inputs):
            return operator(*args)

        cache_key = _make_cache_key(args)
        make_result = self._result_factories.get((operator, cache_key))
        if make_result is not None:
            return make_result(args)

        result = operator(*args)
        is_in_place = result is args[0] and _make_cache_key(args) == cache_key
        if is_in_place:
            self._result_factories[operator, cache_key] = lambda later_args: later_args[0]
        elif isinstance(result, Tensor) and not _shares_storage(result, inputs):
            self._result_factories[operator, cache_key] = _make_result_factory(result)
        return result

    def _add_cost(self, operator: Operator, args: _Args, result: OperatorValue) -> None:
        """Add an operator's launch, its memory traffic and, for a matrix product, its arithmetic to `cost`."""
        base_operator = operator.overloadpacket
        self.cost.kernel_launches += 1

        read = result if base_operator in _LOOKUPS else args
        touched_bytes = 0
        for tensor in collect_tensors([read, result]):
            # An expanded tensor is larger than the memory behind it.
            touched_bytes += min(tensor.nbytes, tensor.untyped_storage().nbytes())

        if base_operator is aten.addmm_:
            base_operator = aten.addmm  # torch has a formula for the out-of-place form only.
        count_flops = flop_registry.get(base_operator)
        if count_flops is None:
            self.cost.non_matmul_bytes += touched_bytes
        else:
            self.cost.matmul_flops += count_flops(*args, out_val=result)
            self.cost.matmul_bytes += touched_bytes


def collect_tensors(tree: object) -> list[Tensor]:
    """Return the tensors in any nesting of lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _mixes_meta_and_real_tensors(args: _Args, kwargs: _Kwargs) -> bool:
    if all(tensor.is_meta for tensor in collect_tensors((args, kwargs))):
        return False
    return any(tensor.is_meta for tensor in collect_tensors(args))


def _to_meta_unless_scalar(tensor: Tensor) -> Tensor:
    """Move a tensor to the meta device. A scalar keeps its value, since torch mixes scalars with any device."""
    return tensor.to("meta") if tensor.ndim else tensor


def _masks_to_positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replace each boolean mask by integer indices. On the meta device, a mask's number of true values is unknown."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            positions.extend(index.nonzero().unbind(1))
        else:
            positions.append(index)
    return positions


def _random_top_indices(topk_args: _Args) -> Tensor:
    """Return real indices for a call of `topk`, as if its scores were uniformly random."""
    # A new generator always has the same seed. So every trace routes alike, which makes estimates repeatable, and the
    # process's global random state is left alone.
    scores = torch.rand(topk_args[0].shape, generator=torch.Generator())
    count_and_dimension = topk_args[1:3]
    return scores.topk(*count_and_dimension).indices


def _make_cache_key(value: object) -> Hashable:
    """Return a cache key for an argument: a tensor's shape, strides and dtype, or another value with its type."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_make_cache_key, value))
    return type(value), value


def _shares_storage(result: Tensor, inputs: list[Tensor]) -> bool:
    return any(result.untyped_storage() is tensor.untyped_storage() for tensor in inputs)


def _make_result_factory(template: Tensor) -> Callable[[_Args], Tensor]:
    """Return a function that makes meta tensors like `template`. Holding `template` would keep its bytes counted."""
    shape = template.shape
    stride = template.stride()
    dtype = template.dtype
    return lambda args: torch.empty_strided(shape, stride, dtype=dtype, device="meta")
