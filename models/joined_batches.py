"""Micro-batches without padding: a language model's documents, such as conversations, joined into one row.

A sample has `tokens` and `labels`, both (tokens,), and any of these keys make its micro-batch a joined one:

- `document_lengths`: the lengths of the documents that the sample consists of. Without it, the sample is one document.
- `positions`: each token's position. Without it, every document counts from 0.

With `shared_prefixes`, one number per document, that many first tokens of a document are those of the document before
it. They must have no labels, and are computed only once.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xbackend.data.samples import IGNORED_LABEL, Sample
from xbackend.family import Batch
from xbackend.kernels.documents import Document

from .causal.structure import run_forward

#: The entries of a joined batch that are (1, sequence). `token_counts` is the number of documents that each token
#: belongs to: 0 for padding, and 2 within a shared prefix.
SEQUENCE_KEYS = frozenset({"tokens", "labels", "positions", "token_counts"})


class DocumentTensors(NamedTuple):
    """One document with its prefix, as the stock model takes it alone. Each tensor is (1, tokens)."""

    tokens: Tensor
    labels: Tensor
    positions: Tensor


def needs_joining(samples: Sequence[Sample]) -> bool:
    """Return whether the samples have documents or positions of their own, so that they cannot simply be stacked."""
    values = samples[0].values
    return "document_lengths" in values or "positions" in values


def join_samples(samples: Sequence[Sample], *, share_prefixes: bool) -> Batch:
    """Return the `SEQUENCE_KEYS` of the samples as one row, and `documents`, which says where attention must stop."""
    documents: list[Document] = []
    columns: dict[str, list[NDArray[np.int64]]] = {name: [] for name in SEQUENCE_KEYS}
    for sample in samples:
        start = 0
        for document in _list_documents(sample, share_prefixes=share_prefixes):
            if document.shared_prefix:
                columns["token_counts"][-1][: document.shared_prefix] += 1

            stored = slice(start + document.shared_prefix, start + document.full_length)
            for name, array in _slice_sample(sample, document, stored).items():
                columns[name].append(array)
            documents.append(document)
            start += document.full_length

    tensors = {name: torch.from_numpy(np.concatenate(arrays)).unsqueeze(0) for name, arrays in columns.items()}
    return {**tensors, "documents": tuple(documents)}


def _list_documents(sample: Sample, *, share_prefixes: bool) -> list[Document]:
    """Return the documents of one sample."""
    values = sample.values
    lengths = values.get("document_lengths", [len(values["tokens"])])
    prefixes = [0] * len(lengths)
    if share_prefixes:
        prefixes = values.get("shared_prefixes", prefixes)
    return [Document(int(length - prefix), int(prefix)) for length, prefix in zip(lengths, prefixes, strict=True)]


def _slice_sample(sample: Sample, document: Document, stored: slice) -> dict[str, NDArray[np.int64]]:
    """Return the `SEQUENCE_KEYS` of one document, whose tokens after any shared prefix are `stored` in the sample."""
    values = sample.values
    labels = values["labels"][stored]
    if sample.is_padding:
        labels = np.full_like(labels, IGNORED_LABEL)

    positions = np.arange(document.shared_prefix, document.full_length)
    if "positions" in values:
        positions = values["positions"][stored]
    return {
        "tokens": values["tokens"][stored],
        "labels": labels,
        "positions": positions,
        "token_counts": np.ones_like(labels),
    }


def pad_to_multiple(batch: Batch, multiple: int, sequence_keys: Collection[str]) -> Batch:
    """Append a document without labels, so that `multiple` divides the length of the entries `sequence_keys`."""
    padding = -batch["tokens"].shape[1] % multiple
    if not padding:
        return batch

    padded = dict(batch)
    for name in batch.keys() & set(sequence_keys):
        tensor = batch[name]
        fill_value = IGNORED_LABEL if name == "labels" else 0
        filler = tensor.new_full((1, padding, *tensor.shape[2:]), fill_value)
        padded[name] = torch.cat([tensor, filler], dim=1)
    padded["documents"] = (*batch["documents"], Document(padding))
    return padded


def equalize_documents(batch: Batch) -> dict[str, Any]:
    """Pad each document at its end to the longest one's length, so that the row can be viewed as a row per document.

    The documents must share no prefixes.
    """
    lengths = [document.length for document in batch["documents"]]
    equalized = dict(batch)
    for name in SEQUENCE_KEYS:
        fill_value = IGNORED_LABEL if name == "labels" else 0
        rows = nn.utils.rnn.pad_sequence(
            list(batch[name][0].split(lengths)), batch_first=True, padding_value=fill_value
        )
        equalized[name] = rows.view(1, -1)
    equalized["documents"] = (Document(max(lengths)),) * len(lengths)
    return equalized


def find_labelled_rows(labels: Tensor) -> Tensor:
    """Return the indices of the tokens that have a label, given `labels` of shape (1, sequence).

    If there are none, the result is `[0]`. The head must still run, because other ranks wait in its collectives.
    """
    rows = torch.nonzero(labels[0] >= 0).flatten()
    if len(rows) == 0:
        return rows.new_zeros(1)
    return rows


def split_into_documents(batch: Batch) -> Iterator[DocumentTensors]:
    """Yield each document of a joined batch, with its own copy of any shared prefix and without padding."""
    start = 0
    previous_start = 0
    for document in batch["documents"]:
        prefix = torch.arange(previous_start, previous_start + document.shared_prefix)
        indices = torch.cat([prefix, torch.arange(start, start + document.length)])
        is_padding = batch["token_counts"][0, indices] == 0
        indices = indices[~is_padding]
        yield DocumentTensors(
            tokens=batch["tokens"][:, indices],
            labels=batch["labels"][:, indices],
            positions=batch["positions"][:, indices],
        )
        previous_start = start
        start += document.length


def compute_plain_losses(model: nn.Module, batch: Batch, *, gives_positions: bool = True) -> Tensor:
    """Return each document's summed cross-entropy, (documents,), by running the stock model on each one alone.

    Without `gives_positions`, the model counts the positions itself.
    """
    losses = []
    for document in split_into_documents(batch):
        positions = document.positions if gives_positions else None
        logits = run_forward(model, document.tokens, positions)
        losses.append(nn.functional.cross_entropy(logits[0].double(), document.labels[0], reduction="sum"))
    return torch.stack(losses)
