"""Watching torch's operators: the bytes of the tensors that are alive, and the work that is asked for."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_LOOKUPS = (aten.embedding, aten.index, aten.gather, aten.index_select)
_INDEXED = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@dataclass
class OperatorCost:
    """What a pass asks of a device and of its tensor-parallel group."""

    matmul_flops: float = 0
    attention_flops: float = 0
    #: Read and written in the device's memory: by products, and by all else.
    matmul_bytes: float = 0
    moved_bytes: float = 0
    operators: float = 0
    #: Of attention's inputs and result, which context parallelism exchanges.
    attention_bytes: float = 0
    #: Whole tensors, once for each time that they go round a ring.
    ring_bytes: float = 0
    ring_passes: float = 0

    def __add__(self, other: "OperatorCost") -> "OperatorCost":
        return OperatorCost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "OperatorCost":
        return OperatorCost(*(value * factor for value in vars(self).values()))


class LiveTensors(TorchDispatchMode):
    """Counts each storage from the operator that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor goes first, and comes back with plain tensors.
        result = self.call(operator, args, kwargs or {})
        given = {id(x.untyped_storage()) for x in tensors_in((args, kwargs))}
        for tensor in tensors_in(result):
            if id(storage := tensor.untyped_storage()) not in given or id(storage) in self._sizes:
                self.count(storage)
        return result

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._free, id(storage)).atexit = False
        self.live += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _free(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


class Tracer(LiveTensors):
    """For meta tensors. Where a choice depends on values, such as a router's, it is drawn evenly at random."""

    def __init__(self) -> None:
        super().__init__()
        self.work = OperatorCost()
        self._known: dict[object, Callable[[Any], Tensor]] = {}

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = operator.overloadpacket
        if any(not x.is_meta for x in tensors_in((args, kwargs))) and any(x.is_meta for x in tensors_in(args)):
            if packet in _INDEXED:
                args = (args[0], [part for index in args[1] for part in _as_positions(index)], *args[2:])
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta") if x.ndim else x, (args, kwargs))
        result = self._shaped(operator, args, kwargs)
        if packet is aten.topk and args[0].is_meta:
            result = result[0], torch.rand(args[0].shape, generator=torch.Generator()).topk(*args[1:3])[1]
        if not (operator.is_view or "empty" in packet.__name__ or packet is aten._unsafe_view):
            self._add(packet, args, result)
        return result

    def _shaped(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most meta kernels are slow Python, and a loop over chunks asks them the same again and again."""
        given = tensors_in(args)
        if operator.is_view or kwargs or not given or not all(x.is_meta for x in given):
            return operator(*args, **kwargs)
        key = operator, _described(args)
        if key in self._known:
            return self._known[key](args)
        result = operator(*args)
        if result is args[0] and key == (operator, _described(args)):
            self._known[key] = lambda args: args[0]
        elif isinstance(result, Tensor) and all(result.untyped_storage() is not x.untyped_storage() for x in given):
            shape, stride, dtype = result.shape, result.stride(), result.dtype
            self._known[key] = lambda _: torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        return result

    def _add(self, packet: Any, args: Any, result: Any) -> None:
        touched = tensors_in([result, result] if packet in _LOOKUPS else [args, result])
        self.work.operators += 1
        size = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in touched)
        if formula := flop_registry.get(aten.addmm if packet is aten.addmm_ else packet):
            self.work.matmul_flops += formula(*args, out_val=result)
            self.work.matmul_bytes += size
        else:
            self.work.moved_bytes += size


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else (index,)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
