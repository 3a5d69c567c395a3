"""What is made of fused attention calls: their arithmetic, and attention that is causal by time without a mask."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """Neighbouring tokens of one time."""

    length: int
    #: None for padding, which nothing sees.
    time: int | None


#: Per sample, its sequence from end to end.
Timeline = Sequence[Sequence[Run]]


def attention_flops(query: Tensor, key: Tensor, causal: bool, window: int | None) -> float:
    """Of the forward pass, without the scores that are masked."""
    keys = key.shape[2]
    reach = min(window or keys, keys)
    return 4 * query.numel() * (reach * (1 - reach / keys / 2) if causal or window else keys)


def attend_in_time(
    attention: Callable[[Tensor, Tensor, Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor, times: Timeline
) -> Tensor:
    """A token sees its own time and all earlier ones. Padding comes out as zeros.

    Over (batch, heads, sequence, head size), with one call per sample and time.
    The calls' keys are views of one tensor, so memory is linear in the tokens.
    """
    results = []
    for runs, *tensors in zip(times, query.split(1), key.split(1), value.split(1), strict=True):
        queries, keys, values = (tensor.split([run.length for run in runs], 2) for tensor in tensors)
        order = sorted((run.time, index) for index, run in enumerate(runs) if run.time is not None)
        all_keys, all_values = (torch.cat([parts[index] for _, index in order], 2) for parts in (keys, values))
        made: dict[int, Tensor] = {}
        seen = 0
        for _, group in itertools.groupby(order, key=lambda entry: entry[0]):
            lengths = {index: runs[index].length for _, index in group}
            seen += sum(lengths.values())
            own = torch.cat([queries[index] for index in lengths], 2)
            result = attention(own, all_keys[:, :, :seen], all_values[:, :, :seen])
            made.update(zip(lengths, result.split(list(lengths.values()), 2), strict=True))
        results.append(torch.cat([made[i] if i in made else torch.zeros_like(q) for i, q in enumerate(queries)], 2))
    return torch.cat(results)


def rearranged(runs: Sequence[Run], spans: Sequence[range]) -> list[Run]:
    """The runs of the sequence that these spans of it make, one after the other."""
    starts = list(itertools.accumulate((run.length for run in runs), initial=0))
    cuts = (
        Run(min(span.stop, start + run.length) - max(span.start, start), run.time)
        for span in spans
        for start, run in zip(starts, runs, strict=False)
    )
    return [cut for cut in cuts if cut.length > 0]
