"""Context parallelism: each rank holds one run of the sequence, and trades it for a share of the heads to attend."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from xbackend.family import Attention, Batch
from xbackend.kernels.attention import rearranged


def own_part(batch: Batch, sequence: Collection[str], cp: ProcessGroup) -> Batch:
    """This rank's run of the batch. Trading heads balances causal attention, so runs need no zigzag order."""
    return {name: t.tensor_split(cp.size(), 1)[cp.rank()] if name in sequence else t for name, t in batch.items()}


def _spans(parts: Sequence[int], ranks: int, rank: int) -> list[range]:
    """Where in the joined sequence a rank's tokens are, as `own_part` deals them out."""
    spans = []
    for start, length in zip(itertools.accumulate(parts, initial=0), parts, strict=False):
        each, spare = divmod(length, ranks)
        spans.append(range(*(start + edge * each + min(edge, spare) for edge in (rank, rank + 1))))
    return spans


def over_whole_sequence(attention: Attention, cp: ProcessGroup) -> Attention:
    ranks = cp.size()
    if ranks == 1:
        return attention

    def to_heads(x: Tensor, runs: list[int]) -> Tensor:
        """(batch, heads, run, size) -> (batch, heads / ranks, sequence, size)"""
        if spare := -x.shape[1] % ranks:
            x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, spare))
        sent = x.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        received: Tensor = all_to_all(cp, sent, runs, [x.shape[2]] * ranks)
        return received.permute(1, 2, 0, 3)

    def to_runs(x: Tensor, runs: list[int]) -> Tensor:
        own = runs[cp.rank()]
        received: Tensor = all_to_all(cp, x.permute(2, 0, 1, 3), [own] * ranks, runs)
        return torch.unflatten(received, 0, (ranks, own)).permute(2, 0, 3, 1, 4).flatten(1, 2)

    def attend(query: Tensor, key: Tensor, value: Tensor, *, parts: Sequence[int] = (), **options: Any) -> Tensor:
        if options.get("whole_keys"):
            return attention(query, key, value, **options)
        heads, kv_heads, parts = query.shape[1], key.shape[1], parts or [query.shape[2] * ranks]
        # Runs of unequal length travel as they are. Padding would need a mask, which leaves the fused path.
        spans = [_spans(parts, ranks, rank) for rank in range(ranks)]
        runs = [sum(map(len, own)) for own in spans]
        if options.get("times"):
            options["times"] = [rearranged(sample, list(itertools.chain(*spans))) for sample in options["times"]]
        if kv_heads % ranks:
            # A query head must land on the same rank as its keys.
            key, value = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (key, value))
        return to_runs(attention(*(to_heads(x, runs) for x in (query, key, value)), **options), runs)[:, :heads]

    return attend
