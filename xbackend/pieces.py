"""Pieces: views of the rectangular parts of a model's weights and optimizer state that one rank holds.

A piece uses upstream names and coordinates, which are those of the unsharded transformers or diffusers model. For
example, if two tensor-parallel ranks shard an (8, 4) weight by rows, rank 1's piece has `full_shape=(8, 4)`,
`offset=(4, 0)` and a view of shape (4, 4).

Engines produce pieces. Weight loading and checkpoints read and write only pieces, so they work under any engine and
parallel layout.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

#: The kinds of state that a parameter has. A trained parameter's `weight` is its fp32 master weight, `exp_avg` and
#: `exp_avg_sq` are Adam's moments, and `ema` is the moving average of the weight.
StateKind = Literal["weight", "grad", "exp_avg", "exp_avg_sq", "ema"]
MOMENTS: tuple[StateKind, ...] = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Piece:
    """A rectangular part of one state tensor, as a view of the memory in which this rank keeps it."""

    #: The upstream name of the parameter or buffer.
    name: str
    kind: StateKind
    #: The shape of the unsharded tensor.
    full_shape: tuple[int, ...]
    #: The index in the unsharded tensor of the view's first element.
    offset: tuple[int, ...]
    #: The rank's own memory, so writing to the view changes the state.
    view: Tensor
    #: Whether another rank owns the same values. The pieces that are not replicas cover each tensor exactly once.
    is_replica: bool = False
    is_frozen: bool = False

    @classmethod
    def unsharded(cls, name: str, tensor: Tensor, kind: StateKind = "weight") -> "Piece":
        """Return one piece that covers all of `tensor`."""
        return cls(name, kind, full_shape=tuple(tensor.shape), offset=(0,) * tensor.ndim, view=tensor.detach())

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects this piece from the unsharded tensor."""
        extents = zip(self.offset, self.view.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in extents)

    def split_rows(self, max_elements: int) -> Iterator["Piece"]:
        """Split the piece along dimension 0 into pieces of at most `max_elements`. A row is never split."""
        if self.view.numel() <= max_elements:
            yield self
            return

        row_elements = math.prod(self.view.shape[1:])
        rows_per_part = max(1, max_elements // row_elements)
        for index, view in enumerate(self.view.split(rows_per_part)):
            first_row = self.offset[0] + index * rows_per_part
            yield replace(self, offset=(first_row, *self.offset[1:]), view=view)


@dataclass(frozen=True)
class Span:
    """Consecutive indices along the sharded dimension of a rank's tensor, and where they are in the unsharded one."""

    local_start: int
    full_start: int
    length: int


class Box(NamedTuple):
    """A rectangular region of a tensor."""

    #: The index of the region's first element.
    corner: tuple[int, ...]
    size: tuple[int, ...]


@dataclass(frozen=True)
class ShardSpec:
    """Where the local tensor of a tensor-parallel rank lies in the unsharded upstream tensor."""

    #: The upstream name of the parameter or buffer.
    name: str
    full_shape: tuple[int, ...]
    #: The dimension of the local tensor that is sharded.
    dim: int = 0
    #: The parts of that dimension that the rank has, or None if the tensor is replicated. A fused QKV weight has three
    #: spans. Local indices that no span covers are padding.
    spans: tuple[Span, ...] | None = None
    #: Whether the local tensor is the transpose of upstream's.
    transposed: bool = False

    @property
    def is_replicated(self) -> bool:
        """Whether every tensor-parallel rank has all of the tensor."""
        return self.spans is None

    def pieces(
        self,
        kind: StateKind,
        local_shape: tuple[int, ...],
        flat: Tensor,
        *,
        start: int = 0,
        is_replica: bool = False,
        is_frozen: bool = False,
    ) -> Iterator[Piece]:
        """Yield the pieces that `flat` consists of, as views of it. Padding is left out.

        `flat` holds the elements of the flattened local tensor from index `start` on. Data parallelism shards
        flattened tensors, so `flat` may begin and end in the middle of a row.
        """
        position = 0
        for box in flat_range_to_boxes(local_shape, start, start + flat.numel()):
            box_elements = math.prod(box.size)
            values = flat.detach()[position : position + box_elements].view(box.size)
            position += box_elements

            for offset, view in self._split_by_spans(box.corner, values):
                if self.transposed:
                    offset = offset[::-1]
                    view = view.t()
                yield Piece(self.name, kind, self.full_shape, offset, view, is_replica=is_replica, is_frozen=is_frozen)

    def _split_by_spans(self, corner: tuple[int, ...], values: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Cut a box of the local tensor along the spans, and yield each part's unsharded offset with its view."""
        if self.spans is None:
            yield corner, values
            return

        box_start = corner[self.dim]
        box_end = box_start + values.shape[self.dim]
        for span in self.spans:
            overlap_start = max(span.local_start, box_start)
            overlap_end = min(span.local_start + span.length, box_end)
            if overlap_start >= overlap_end:
                continue

            offset = list(corner)
            offset[self.dim] = span.full_start + overlap_start - span.local_start
            view = values.narrow(self.dim, overlap_start - box_start, overlap_end - overlap_start)
            yield tuple(offset), view


def flat_range_to_boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cut the elements from `start` to `stop` of a flattened row-major tensor into a few boxes, in order.

    In a matrix, these are at most the end of one row, a block of complete rows, and the beginning of another row. For
    the shape (4, 3), `start=2` and `stop=10` give a (1, 1) box at (0, 2), a (2, 3) box at (1, 0) and a (1, 1) box at
    (3, 0).
    """
    if not shape:
        if start < stop:
            yield Box(corner=(), size=())
        return

    row_shape = shape[1:]
    row_elements = math.prod(row_shape)
    row_origin = (0,) * len(row_shape)
    while start < stop:
        row, start_in_row = divmod(start, row_elements)
        complete_rows = (stop - start) // row_elements

        if start_in_row == 0 and complete_rows > 0:
            yield Box(corner=(row, *row_origin), size=(complete_rows, *row_shape))
            start += complete_rows * row_elements
        else:
            stop_in_row = min(stop - row * row_elements, row_elements)
            for box in flat_range_to_boxes(row_shape, start_in_row, stop_in_row):
                yield Box(corner=(row, *box.corner), size=(1, *box.size))
            start += stop_in_row - start_in_row
