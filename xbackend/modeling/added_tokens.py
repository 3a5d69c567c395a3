"""Fills an embedding or a head that has rows for `model.added_tokens`. Each new row is the mean of the old tokens'.

With such a row, a new token's logit is the mean of the old logits, so the model's predictions hardly change.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xbackend.family import Family
from xbackend.job.vocabulary import AddedTokens
from xbackend.pieces import Piece

#: The mean is summed over this many rows at a time, in every layout, so that it is the same to the bit.
_ROWS_PER_READ = 4096

#: Fills pieces of a tensor as it was before tokens were added.
FillFunction = Callable[[Sequence[Piece]], None]


def find_vocabulary_weights(family: Family) -> set[str]:
    """Return the upstream names of the embedding's and the head's weights. Tied weights have one name."""
    layers = (family.plan.embedding, family.plan.head)
    return {family.upstream_name(f"{layer}.weight") for layer in layers if layer}


def fill_with_added_tokens(pieces: Sequence[Piece], added: AddedTokens, fill_old: FillFunction) -> None:
    """Fill a rank's pieces of one (vocabulary, width) tensor: the old rows with `fill_old`, and then the new ones."""
    mean_row = None
    for piece in pieces:
        rows, columns = piece.slices
        if rows.start < added.old_rows:
            old_shape = (added.old_rows, piece.full_shape[1])
            fill_old([replace(piece, full_shape=old_shape, view=piece.view[: added.old_rows - rows.start])])

        start = max(added.new_ids.start, rows.start)
        stop = min(added.new_ids.stop, rows.stop)
        if start >= stop:
            continue
        if mean_row is None:
            mean_row = _compute_mean_row(piece, added, fill_old)
        piece.view[start - rows.start : stop - rows.start].copy_(mean_row[columns])


def _compute_mean_row(piece: Piece, added: AddedTokens, fill_old: FillFunction) -> Tensor:
    """Return the mean of the old tokens' rows of the unsharded tensor that `piece` is a part of, on the host."""
    old_tokens = added.new_ids.start
    width = piece.full_shape[1]

    total = torch.zeros(width, dtype=torch.float64)
    for start in range(0, old_tokens, _ROWS_PER_READ):
        rows = torch.empty(min(_ROWS_PER_READ, old_tokens - start), width)
        fill_old([Piece(piece.name, "weight", full_shape=(added.old_rows, width), offset=(start, 0), view=rows)])
        total += rows.sum(dim=0, dtype=torch.float64)
    return (total / old_tokens).float()
