"""Ulysses context parallelism.

Outside attention, each rank holds a part of the sequence. For attention, an all-to-all gives each rank all of the
sequence for a part of the heads, and a second all-to-all trades the result back. Every rank thus does the same work
even in causal attention, and the sequence needs no zigzag order.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all, reduce_from_tensor_model_parallel_region
from torch import Tensor
from torch.distributed import ProcessGroup

from xbackend.family import Attention, Batch
from xbackend.kernels.attention import reorder_segments


def shard_batch(batch: Batch, sequence_keys: Collection[str], group: ProcessGroup) -> Batch:
    """Keep only this rank's tokens of the entries `sequence_keys`, which are (batch, sequence, ...)."""
    sharded = dict(batch)
    for name, value in batch.items():
        if name in sequence_keys:
            sharded[name] = value.tensor_split(group.size(), dim=1)[group.rank()]
    return sharded


def sum_over_ranks(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Sum a tensor over the ranks of `group`. The backward pass hands each rank's gradient through unchanged."""
    # megatron-core's function works for any group, and sums in place.
    total: Tensor = reduce_from_tensor_model_parallel_region(tensor.clone(), group=group)
    return total


def with_context_parallelism(attention: Attention, group: ProcessGroup) -> Attention:
    """Wrap an attention kernel, so that it attends over the tokens of all the ranks of `group`."""
    if group.size() == 1:
        return attention
    return _UlyssesAttention(attention, group)


class _UlyssesAttention:
    """An attention kernel between two all-to-alls."""

    def __init__(self, attention: Attention, group: ProcessGroup) -> None:
        self._attention = attention
        self._group = group
        self._ranks = group.size()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, parts: Sequence[int] = (), **options: Any
    ) -> Tensor:
        """Attend over all of the sequence. The tensors and the result are (batch, heads, local tokens, head size).

        Args:
            parts: The unsharded lengths of the sequences that were concatenated into this one, such as text and image.
                Each of them is sharded separately. Empty means one sequence, which the ranks share equally.
            options: Passed on to the kernel. `whole_keys` says that every rank has all keys and values, so nothing is
                exchanged. `times` gives each sample's tokens their time steps, and is reordered with the tokens.
                `sinks` has a logit for each query head, and each rank uses those of the heads that it gets.
        """
        if options.get("whole_keys"):
            # This is cross-attention to a sequence that every rank has in full.
            return self._attention(query, key, value, **options)

        heads = query.shape[1]
        kv_heads = key.shape[1]
        if not parts:
            parts = [query.shape[2] * self._ranks]

        # The ranks may have unequal numbers of tokens. Padding them would need a mask, which fused kernels refuse.
        gathered_order: list[range] = []
        tokens_per_rank = []
        for rank in range(self._ranks):
            token_ranges = _compute_token_ranges(parts, self._ranks, rank)
            gathered_order.extend(token_ranges)
            tokens_per_rank.append(sum(len(tokens) for tokens in token_ranges))

        if options.get("times"):
            # The gathered sequence is ordered by rank and not by part, so the tokens' times must be too.
            options["times"] = [reorder_segments(times, gathered_order) for times in options["times"]]

        if options.get("sinks") is not None:
            # A sink gets its gradient on one rank. It is then summed over the ranks, as every weight's gradient is.
            padded_sinks = torch.nn.functional.pad(options["sinks"], (0, -heads % self._ranks))
            options["sinks"] = padded_sinks.chunk(self._ranks)[self._group.rank()]

        if kv_heads % self._ranks != 0:
            # A query head must land on the same rank as its keys and values.
            key = key.repeat_interleave(heads // kv_heads, dim=1)
            value = value.repeat_interleave(heads // kv_heads, dim=1)

        query = self._shard_by_heads(query, tokens_per_rank)
        key = self._shard_by_heads(key, tokens_per_rank)
        value = self._shard_by_heads(value, tokens_per_rank)
        output = self._attention(query, key, value, **options)

        # Holding these through the second all-to-all would raise the peak memory of an evaluation.
        del query, key, value
        padded_output = self._shard_by_tokens(output, tokens_per_rank)
        return padded_output[:, :heads]

    def _shard_by_heads(self, tensor: Tensor, tokens_per_rank: list[int]) -> Tensor:
        """Trade (batch, heads, local tokens, size) for (batch, heads / ranks, all tokens, size).

        Heads of zeros are appended first, if the ranks do not divide the heads.
        """
        padding_heads = -tensor.shape[1] % self._ranks
        if padding_heads:
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, padding_heads))
        local_tokens = tensor.shape[2]

        # The all-to-all splits dimension 0: (ranks * local tokens, batch, heads / ranks, size).
        by_destination = tensor.unflatten(1, (self._ranks, -1))
        sent = by_destination.permute(1, 3, 0, 2, 4).flatten(0, 1)
        received: Tensor = all_to_all(self._group, sent, tokens_per_rank, [local_tokens] * self._ranks)
        return received.permute(1, 2, 0, 3)

    def _shard_by_tokens(self, tensor: Tensor, tokens_per_rank: list[int]) -> Tensor:
        """Trade (batch, heads / ranks, all tokens, size) for (batch, heads, local tokens, size)."""
        local_tokens = tokens_per_rank[self._group.rank()]

        sent = tensor.permute(2, 0, 1, 3)
        received: Tensor = all_to_all(self._group, sent, [local_tokens] * self._ranks, tokens_per_rank)
        # (ranks, local tokens, batch, heads / ranks, size)
        by_source = torch.unflatten(received, 0, (self._ranks, local_tokens))
        return by_source.permute(2, 0, 3, 1, 4).flatten(1, 2)


def _compute_token_ranges(parts: Sequence[int], ranks: int, rank: int) -> list[range]:
    """Return the positions in the joined sequence of one rank's tokens, with one range for each part.

    Each part is split as `tensor_split` does it: the first ranks get one spare token each.

    For example, with `parts=[3, 4]` and 2 ranks, rank 0 gets `[range(0, 2), range(3, 5)]`.
    """
    ranges = []
    part_start = 0
    for length in parts:
        tokens_each, spare_tokens = divmod(length, ranks)
        start = part_start + rank * tokens_each + min(rank, spare_tokens)
        stop = part_start + (rank + 1) * tokens_each + min(rank + 1, spare_tokens)
        ranges.append(range(start, stop))
        part_start += length
    return ranges
