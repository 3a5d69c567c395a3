"""Pieces: the parts of a model's state that one rank holds, in upstream's names and coordinates.

Whatever fills or reads state goes through pieces, so it needs to know no engine and no layout.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

#: A trained `weight` is its fp32 master. Adam's moments follow, and the weight's moving average.
Kind = Literal["weight", "grad", "exp_avg", "exp_avg_sq", "ema"]
MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Piece:
    name: str
    kind: Kind
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]
    #: The rank's own memory: writing to it changes the state.
    view: Tensor
    #: Another rank has the same values. The pieces that are no replicas cover each tensor exactly once.
    is_replica: bool = False
    is_frozen: bool = False

    @classmethod
    def unsharded(cls, name: str, tensor: Tensor, kind: Kind = "weight") -> "Piece":
        return cls(name, kind, tuple(tensor.shape), (0,) * tensor.ndim, tensor.detach())

    def parts(self, most_elements: int) -> Iterator["Piece"]:
        """The piece in runs of whole rows, each of about `most_elements` at most."""
        if self.view.numel() <= most_elements:
            yield self
            return
        rows = max(1, most_elements // math.prod(self.view.shape[1:]))
        for index, view in enumerate(self.view.split(rows)):
            yield replace(self, offset=(self.offset[0] + index * rows, *self.offset[1:]), view=view)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where the view lies in the full tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.view.shape, strict=True))


@dataclass(frozen=True)
class Span:
    local_start: int
    full_start: int
    length: int


@dataclass(frozen=True)
class Shard:
    """How a rank's tensor lies in the upstream one."""

    name: str
    full_shape: tuple[int, ...]
    #: The local dimension that was split, and the runs along it. What no run covers is padding.
    dim: int = 0
    spans: tuple[Span, ...] | None = None
    #: The local tensor is the transpose of upstream's.
    transposed: bool = False

    def pieces(
        self,
        kind: Kind,
        local_shape: tuple[int, ...],
        flat: Tensor,
        start: int = 0,
        is_replica: bool = False,
        is_frozen: bool = False,
    ) -> Iterator[Piece]:
        """The pieces in `flat`, which holds the flattened local tensor from element `start` on."""
        position = 0
        for corner, size in boxes(local_shape, start, start + flat.numel()):
            box = flat.detach()[position : position + math.prod(size)].view(size)
            position += box.numel()
            for offset, view in self._cut(corner, box):
                if self.transposed:
                    offset, view = offset[::-1], view.t()
                yield Piece(self.name, kind, self.full_shape, offset, view, is_replica, is_frozen)

    def _cut(self, corner: tuple[int, ...], box: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        if self.spans is None:
            yield corner, box
            return
        dim = self.dim
        for span in self.spans:
            low = max(span.local_start, corner[dim])
            high = min(span.local_start + span.length, corner[dim] + box.shape[dim])
            if low < high:
                offset = (*corner[:dim], span.full_start + low - span.local_start, *corner[dim + 1 :])
                yield offset, box.narrow(dim, low - corner[dim], high - low)


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a flat range of a row-major tensor into a few boxes, in order, each as (corner, size)."""
    if not shape:
        yield from [((), ())] * (stop - start)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(stop, (index + 1) * row)
            for corner, size in boxes(shape[1:], inside, end - index * row):
                yield (index, *corner), (1, *size)
            start = end
