"""A run of units as a model that megatron-core's pipeline schedules can drive."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from megatron.core.enums import ModelType
from torch import Tensor, nn

from xbackend.family import Batch, Streams

#: A unit with all that the engine has wrapped around it: (streams, batch, dropout seed) -> streams.
Step = Callable[[Streams, Batch, int], Streams]
Shapes = Mapping[str, tuple[int, ...]]


class Stage(nn.Module):
    """Only one tensor crosses a stage, so the streams travel packed into one of shape (elements, 1, 1)."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        config: Any,
        modules: Sequence[nn.Module],
        steps: Sequence[Step],
        is_first: bool,
        is_last: bool,
        tied_across_stages: nn.Parameter | None,
    ) -> None:
        super().__init__()
        self.config = config
        self.members = nn.ModuleList(modules)
        self.pre_process, self.post_process = is_first, is_last
        self.share_embeddings_and_output_weights = tied_across_stages is not None
        # A function, since an attribute would register the parameter with this module too.
        self.shared_embedding_or_output_weight = lambda: tied_across_stages
        self._steps = steps
        self._input: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self._input,) = tensors

    def forward(self, batch: Batch, seed: int, shapes: Shapes, elements: int) -> Tensor:
        received, self._input = self._input, None
        streams = {} if received is None else _unpack(received, shapes)
        for step in self._steps:
            streams = step(streams, batch, seed)
        return streams["loss"] if self.post_process else _pack(streams, shapes, elements)


def packed_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _pack(streams: Streams, shapes: Shapes, elements: int) -> Tensor:
    actual = {name: tuple(stream.shape) for name, stream in streams.items()}
    if actual != shapes:
        raise ValueError(f"the family's stream_shapes promised {dict(shapes)}, but its units made {actual}")
    parts = [streams[name].reshape(-1, 1, 1) for name in shapes]
    # Always a copy: once it is sent, the schedule frees its memory, which must not be a stream's.
    return torch.cat([*parts, parts[0].new_zeros(elements - packed_size(shapes), 1, 1)])


def _unpack(packed: Tensor, shapes: Shapes) -> Streams:
    sizes = [*map(math.prod, shapes.values()), len(packed) - packed_size(shapes)]
    return {name: part.view(shapes[name]) for name, part in zip(shapes, packed.split(sizes), strict=False)}
