"""Attention that is causal by time step, for video models in which a frame attends to itself and to earlier frames.

Fused kernels do not take such a block-causal mask, so each time step gets one unmasked call over the keys that it sees.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Segment(NamedTuple):
    """Neighbouring tokens that belong to one time step, such as the patches of a frame."""

    length: int
    #: None marks padding, which no token attends to.
    time: int | None


#: For each sample of a batch, the segments that make up its sequence, in order.
Timeline = Sequence[Sequence[Segment]]

#: A function from a query, a key and a value to the result of unmasked attention.
FullAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


def attend_in_time(attention: FullAttention, query: Tensor, key: Tensor, value: Tensor, times: Timeline) -> Tensor:
    """Let each token attend to the tokens of its own time step and of all earlier ones. Padding comes out as zeros.

    The tensors are (batch, heads, sequence, head size). `attention` is called once per sample and time step.
    """
    samples = zip(times, query.split(1), key.split(1), value.split(1), strict=True)
    outputs = []
    for segments, sample_query, sample_key, sample_value in samples:
        outputs.append(_attend_in_one_sample(attention, sample_query, sample_key, sample_value, segments=segments))
    return torch.cat(outputs)


def _attend_in_one_sample(
    attention: FullAttention, query: Tensor, key: Tensor, value: Tensor, *, segments: Sequence[Segment]
) -> Tensor:
    """Do the work of `attend_in_time` for tensors of shape (1, heads, sequence, head size)."""
    lengths = [segment.length for segment in segments]
    queries = query.split(lengths, dim=2)
    keys = key.split(lengths, dim=2)
    values = value.split(lengths, dim=2)

    # With the keys sorted by time, each call takes a view of one tensor's start, so memory is linear in the tokens.
    time_steps = _group_by_time(segments)
    in_time_order = []
    for indices in time_steps:
        in_time_order += indices
    sorted_keys = torch.cat([keys[index] for index in in_time_order], dim=2)
    sorted_values = torch.cat([values[index] for index in in_time_order], dim=2)

    outputs: dict[int, Tensor] = {}
    visible = 0
    for indices in time_steps:
        step_lengths = [lengths[index] for index in indices]
        visible += sum(step_lengths)
        step_query = torch.cat([queries[index] for index in indices], dim=2)
        step_output = attention(step_query, sorted_keys[:, :, :visible], sorted_values[:, :, :visible])
        outputs.update(zip(indices, step_output.split(step_lengths, dim=2), strict=True))

    for index, segment in enumerate(segments):
        if segment.time is None:
            outputs[index] = torch.zeros_like(queries[index])
    return torch.cat([outputs[index] for index in sorted(outputs)], dim=2)


def _group_by_time(segments: Sequence[Segment]) -> list[list[int]]:
    """Return the indices of the segments in each time step, earliest step first. Padding is left out."""
    indices: dict[int, list[int]] = {}
    for index, segment in enumerate(segments):
        if segment.time is not None:
            indices.setdefault(segment.time, []).append(index)
    return [indices[time] for time in sorted(indices)]


def reorder_segments(segments: Sequence[Segment], spans: Sequence[range]) -> list[Segment]:
    """Return the segments of the sequence that results from joining `spans` of the original one, in their order.

    Context parallelism needs this, because it gathers tokens in the order of the ranks. For example, `[Segment(3, 0),
    Segment(1, 1)]` with the spans `[range(2, 4), range(0, 2)]` gives `[Segment(1, 0), Segment(1, 1), Segment(2, 0)]`.
    """
    result = []
    for span in spans:
        start = 0
        for segment in segments:
            stop = start + segment.length
            overlap = min(span.stop, stop) - max(span.start, start)
            if overlap > 0:
                result.append(Segment(overlap, segment.time))
            start = stop
    return result
