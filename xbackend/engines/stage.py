"""A pipeline stage: consecutive units of a model as one module, which any library's pipeline schedule can drive.

A unit is the model's input, one transformer block, or its output. Units exchange streams, which are named tensors such
as the hidden states. The output unit returns the stream "loss", and optionally "prediction", "metrics" and "scores".
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xbackend.engines.flops import FlopCounter
from xbackend.family import Batch, Streams

#: The shape of each stream, which is a named tensor that one unit hands to the next.
StreamShapes = Mapping[str, tuple[int, ...]]
#: A unit's forward pass. It takes the incoming streams, the micro-batch and the micro-batch's dropout seed.
UnitForward = Callable[[Streams, Batch, int], Streams]


@dataclass(frozen=True)
class QueuedBatch:
    """A micro-batch that waits for a stage to run it."""

    #: This rank's part of the micro-batch, on the host.
    batch: Batch
    #: The seed of its dropout masks.
    seed: int
    #: The shapes of the streams that cross between stages.
    shapes: StreamShapes


class UnitModule(nn.Module):
    """A unit (the input, a block or the output) as a module, so that ZeRO 3 and FSDP can gather its weights."""

    def __init__(
        self, members: Sequence[nn.Module], forward: UnitForward, *, is_block: bool, is_nested: bool = False
    ) -> None:
        super().__init__()
        #: The stock model's modules whose weights the unit uses.
        self.members = nn.ModuleList(members)
        self.is_block = is_block
        #: Whether the output unit calls this block, so that the stage does not.
        self.is_nested = is_nested
        #: The modules of routed experts within the members.
        self.experts: list[nn.Module] = []
        self._forward = forward

    def forward(self, streams: Streams, batch: Batch, seed: int) -> Streams:
        return self._forward(streams, batch, seed)


class Stage(nn.Module):
    """A pipeline stage. Each call runs the next micro-batch of its queue through its units.

    Every stage has its own copy of the micro-batches, so only the streams cross between stages. They travel packed
    into one tensor, which is a form that every library's schedule can send.
    """

    def __init__(
        self,
        units: Sequence[UnitModule],
        *,
        is_first: bool,
        is_last: bool,
        to_device: Callable[[Tensor], Tensor],
        flops: FlopCounter,
    ) -> None:
        super().__init__()
        self.units = list(units)
        # A plain list keeps the units' type, but only a ModuleList makes their parameters the stage's.
        self._registered_units = nn.ModuleList(units)
        self.is_first = is_first
        self.is_last = is_last
        self._to_device = to_device
        self._flops = flops

    def queue(self, batches: Sequence[QueuedBatch], packed_elements: int, loss_factor: Tensor) -> None:
        """Set the micro-batches of the next calls, and forget the results of the earlier ones.

        Args:
            packed_elements: The size to which the packed streams of every micro-batch are padded.
            loss_factor: What the last stage multiplies each micro-batch's summed loss by.
        """
        self._queue = deque(batches)
        self._packed_elements = packed_elements
        self._loss_factor = loss_factor
        #: On the last stage, the summed loss of each micro-batch that has run.
        self.losses: list[Tensor] = []
        #: On the last stage, each micro-batch's `metrics` and `scores`, if the output unit makes them.
        self.metrics: list[Tensor] = []
        self.scores: list[Tensor] = []
        #: On the last stage, the latest micro-batch's prediction, if the output unit makes one.
        self.prediction: Tensor | None = None

    def forward(self, received: Tensor | None = None) -> Tensor:
        """Run the next micro-batch on the packed streams `received`, which the first stage ignores.

        Returns the packed streams for the next stage, or on the last stage the loss times its factor.
        """
        queued = self._queue.popleft()
        batch = self._batch_on_device(queued.batch)

        streams: Streams = {}
        if not self.is_first and received is not None:
            streams = _unpack(received, queued.shapes)

        with self._flops.counting():
            for unit in self.units:
                if not unit.is_nested:
                    streams = unit(streams, batch, queued.seed)

        if not self.is_last:
            return _pack(streams, queued.shapes, self._packed_elements)

        self.losses.append(streams["loss"].detach())
        if "metrics" in streams:
            self.metrics.append(streams["metrics"])
        if "scores" in streams:
            self.scores.append(streams["scores"])
        self.prediction = streams.get("prediction")
        return streams["loss"] * self._loss_factor

    def _batch_on_device(self, batch: Batch) -> Batch:
        """Return the batch with its tensors on the device. Its other values stay on the host."""
        moved = dict(batch)
        for name, value in batch.items():
            if isinstance(value, Tensor):
                moved[name] = self._to_device(value)
        return moved


def count_packed_elements(shapes: StreamShapes) -> int:
    """Count the elements of all the streams."""
    return sum(math.prod(shape) for shape in shapes.values())


def _pack(streams: Streams, shapes: StreamShapes, packed_elements: int) -> Tensor:
    """Concatenate the streams and zeros into (packed_elements, 1, 1). megatron-core sends three dimensions."""
    actual_shapes = {name: tuple(stream.shape) for name, stream in streams.items()}
    if actual_shapes != shapes:
        raise ValueError(f"the family's stream_shapes promised {dict(shapes)}, but its units made {actual_shapes}")

    flat_streams = [streams[name].reshape(-1, 1, 1) for name in shapes]
    padding = flat_streams[0].new_zeros(packed_elements - count_packed_elements(shapes), 1, 1)
    # Even a single stream is copied, because megatron-core frees the memory of a tensor that it has sent.
    return torch.cat([*flat_streams, padding])


def _unpack(packed: Tensor, shapes: StreamShapes) -> Streams:
    """Return the streams in a packed tensor, as views of it."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    padding_size = len(packed) - sum(sizes)
    *flat_streams, _padding = packed.split([*sizes, padding_size])
    return {name: flat.view(shapes[name]) for name, flat in zip(shapes, flat_streams, strict=True)}
