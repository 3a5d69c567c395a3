"""A run of units as one module, which any library's pipeline schedule can drive."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xbackend.engines.flops import FlopCounter
from xbackend.family import Batch, Streams

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class QueuedBatch:
    """This rank's part of a micro-batch, on the host, and the shapes of its streams."""

    batch: Batch
    seed: int
    shapes: Shapes


class Step(nn.Module):
    """A unit with all that was wrapped around it. A module, so that its weights can be gathered around its call."""

    def __init__(
        self, modules: Sequence[nn.Module], run: Callable[[Streams, Batch, int], Streams], is_block: bool
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(modules)
        self.is_block = is_block
        self._run = run

    def forward(self, streams: Streams, batch: Batch, seed: int) -> Streams:
        return self._run(streams, batch, seed)


class Stage(nn.Module):
    """Each call runs the next queued micro-batch. Between stages, the streams travel packed into one flat tensor."""

    def __init__(
        self,
        steps: Sequence[Step],
        is_first: bool,
        is_last: bool,
        to_device: Callable[[Tensor], Tensor],
        flops: FlopCounter,
    ) -> None:
        super().__init__()
        self.steps = nn.ModuleList(steps)
        self.is_first, self.is_last = is_first, is_last
        self._to_device, self._flops = to_device, flops

    def queue(self, work: Sequence[QueuedBatch], elements: int, loss_factor: Tensor) -> None:
        self._work, self._elements, self._loss_factor = deque(work), elements, loss_factor
        self.losses: list[Tensor] = []
        self.prediction: Tensor | None = None

    def forward(self, received: Tensor | None = None) -> Tensor:
        """The packed streams, or from the last stage the loss times its factor. The first ignores `received`."""
        work = self._work.popleft()
        batch = {name: self._to_device(x) if isinstance(x, Tensor) else x for name, x in work.batch.items()}
        streams = {} if self.is_first or received is None else _unpack(received, work.shapes)
        with self._flops.counting():
            for step in self.steps:
                streams = step(streams, batch, work.seed)
        if not self.is_last:
            return _pack(streams, work.shapes, self._elements)
        self.losses.append(streams["loss"].detach())
        self.prediction = streams.get("prediction")
        return streams["loss"] * self._loss_factor


def packed_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _pack(streams: Streams, shapes: Shapes, elements: int) -> Tensor:
    """(elements, 1, 1), since megatron sends three dimensions."""
    actual = {name: tuple(stream.shape) for name, stream in streams.items()}
    if actual != shapes:
        raise ValueError(f"the family's stream_shapes promised {dict(shapes)}, but its units made {actual}")
    parts = [streams[name].reshape(-1, 1, 1) for name in shapes]
    # Always a copy: once it is sent, megatron frees its memory, which must not be a stream's.
    return torch.cat([*parts, parts[0].new_zeros(elements - packed_size(shapes), 1, 1)])


def _unpack(packed: Tensor, shapes: Shapes) -> Streams:
    sizes = [*map(math.prod, shapes.values()), len(packed) - packed_size(shapes)]
    return {name: part.view(shapes[name]) for name, part in zip(shapes, packed.split(sizes), strict=False)}
