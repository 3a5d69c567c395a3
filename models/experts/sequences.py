"""Says which tokens of a language model's micro-batch form a sequence, for balancing the experts."""

from torch import Tensor

from xbackend.family import Batch, RoutedSequence
from xbackend.kernels.documents import Document


def list_labelled_sequences(batch: Batch) -> list[RoutedSequence]:
    """Return each row of the batch, or each of its documents, with its number of labels as its weight.

    A sequence ends at its last label. What follows, such as padding, has no effect on the language loss either.
    """
    labels: Tensor = batch["labels"]
    rows, row_length = labels.shape
    documents = batch.get("documents") or [Document(row_length)] * rows
    has_label = labels.flatten() >= 0

    sequences = []
    start = 0
    previous_start = 0
    for document in documents:
        labelled = has_label[start : start + document.length].nonzero()
        if len(labelled):
            tokens = range(start, start + int(labelled[-1]) + 1)
            prefix = range(previous_start, previous_start + document.shared_prefix)
            sequences.append(RoutedSequence(tokens, prefix, weight=len(labelled)))
        else:
            sequences.append(RoutedSequence(tokens=range(0), prefix=range(0), weight=0.0))
        previous_start = start
        start += document.length
    return sequences
