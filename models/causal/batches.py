"""Adds to a language model's batch what the general family's units need.

That is `row_count`, the number of rows in which the model takes the tokens, and unless the blocks are nested their
arguments, as arguments.py describes.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from xbackend.errors import InputError
from xbackend.family import Batch

from .. import joined_batches
from .arguments import make_batch_entries
from .constants import depends_on_length
from .skeleton import Skeleton
from .traits import Traits


class BatchFinisher:
    """Finishes the batches of one model, on the host."""

    def __init__(self, skeleton: Skeleton, traits: Traits) -> None:
        self._skeleton = skeleton
        self._traits = traits
        self.rope_depends_on_length = any(map(depends_on_length, skeleton.model.modules()))
        self._record_stacked_arguments = functools.lru_cache(maxsize=1)(self.record_plain_arguments)

    def finish_stacked(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Finish a batch that has one sequence in each row."""
        rows, length = batch["tokens"].shape
        batch = batch | {"row_count": rows}
        if self._traits.is_nested:
            return batch
        return batch | self._record_stacked_arguments(rows, length)

    def finish_joined(self, batch: dict[str, Any], sequence_keys: Collection[str]) -> dict[str, Any]:
        """Finish a batch of documents. `sequence_keys` names the entries that have a value for each token."""
        traits = self._traits
        if self.rope_depends_on_length and (traits.is_nested or not traits.joins_documents):
            raise InputError(
                "this model's rope scaling depends on a sequence's length, and it cannot be applied to each document "
                "separately. Turn the scaling off with model.config.rope_scaling = {}."
            )

        rows = 1
        if not traits.joins_documents:
            # Layers such as state-space ones would carry one document over into the next, so each gets its own row.
            batch = joined_batches.equalize_documents(batch)
            rows = len(batch["documents"])
        batch = batch | {"row_count": rows}
        if traits.is_nested:
            return batch
        if self.rope_depends_on_length:
            return batch | self._record_arguments_by_document(batch, sequence_keys)
        return batch | self._record_arguments(rows, batch["positions"].view(rows, -1))

    def record_plain_arguments(self, rows: int, length: int) -> dict[str, Any]:
        """Return the blocks' arguments for rows whose positions count from 0."""
        return self._record_arguments(rows, torch.arange(length).unsqueeze(0))

    def _record_arguments(self, rows: int, positions: Tensor) -> dict[str, Any]:
        given_positions = positions if self._traits.takes_positions else None
        return make_batch_entries(self._skeleton.record_calls((rows, positions.shape[1]), given_positions))

    def _record_arguments_by_document(self, batch: Batch, sequence_keys: Collection[str]) -> dict[str, Any]:
        """Return the blocks' arguments as each document would have them alone, joined along the sequence."""
        parts = []
        for document in joined_batches.split_into_documents(batch):
            parts.append(self._record_arguments(1, document.positions))

        joined = dict(parts[0])
        for name in joined.keys() & set(sequence_keys):
            joined[name] = torch.cat([part[name] for part in parts], dim=1)
        return joined
